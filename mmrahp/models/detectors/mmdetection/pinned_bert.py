"""Resolving BERT's name like any other model's: pinned, or from ``$MMRAHP_MODELS``."""

from functools import partial
from types import SimpleNamespace

from mmrahp.encoders.hub import load_pretrained


def pin_bert_downloads() -> None:
    """Route MMDetection's ``from_pretrained`` calls, which take no revision, through ``hub``."""
    import transformers
    from mmdet.models.dense_heads import atss_vlfusion_head
    from mmdet.models.language_models import bert

    for module, attribute, loader in (
        (bert, 'AutoTokenizer', transformers.AutoTokenizer),
        (bert, 'BertConfig', transformers.BertConfig),
        (bert, 'HFBertModel', transformers.BertModel),
        (atss_vlfusion_head, 'BertConfig', transformers.BertConfig),
    ):
        proxy = SimpleNamespace(from_pretrained=partial(load_pretrained, loader))
        setattr(module, attribute, proxy)
