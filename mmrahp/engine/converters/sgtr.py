"""The DETR that SGTR (Li et al., CVPR 2022) starts from, as cvpods saves it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmrahp.engine.converters import common
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

RENAMES = [
    (r'^backbone\.stem\.', 'backbone.'),
    *((rf'^backbone\.res{stage + 1}\.', f'backbone.layer{stage}.') for stage in range(1, 5)),
    (r'\.conv(\d)\.norm\.', r'.bn\1.'),
    (r'\.shortcut\.norm\.', '.downsample.1.'),
    (r'\.shortcut\.', '.downsample.0.'),
    (r'^input_proj\.', 'neck.convs.0.conv.'),
    (r'^query_embed\.', 'query_embedding.'),
    (r'^transformer\.decoder\.norm\.', 'decoder.post_norm.'),
    (r'^transformer\.', ''),
    (r'\.self_attn\.', '.self_attn.attn.'),
    (r'\.multihead_attn\.', '.cross_attn.attn.'),
    *((rf'\.norm{index + 1}\.', f'.norms.{index}.') for index in range(3)),
    *common.FFN_RENAMES,
    (r'^class_embed\.', 'bbox_head.fc_cls.'),
    (r'^bbox_embed\.layers\.0\.', 'bbox_head.reg_ffn.layers.0.0.'),
    (r'^bbox_embed\.layers\.1\.', 'bbox_head.reg_ffn.layers.1.'),
    (r'^bbox_embed\.layers\.2\.', 'bbox_head.fc_reg.'),
    (r'^', 'detector.'),
]


def convert_checkpoint(
    path: str | Path, cfg_options: Mapping[str, Any], objects: Sequence[str] | None = None
) -> dict[str, Any]:
    """The background is the last class already, and the batch norms have torch's epsilon."""
    weights, _ = common.read_reference_checkpoint(path, 'sgtr_detr.py')
    if 'class_embed.weight' not in weights:
        raise InputError(f'{path}: it has no class_embed.weight, so it is not a DETR')
    model_type = {'model.type': 'DetectorOnly', 'model.kind': 'detr'}
    cfg = common.load_base_config('_base_/models/detr_caffe.py', model_type, cfg_options)
    class_count = len(weights['class_embed.weight']) - 1
    vocabulary = Vocabulary(common.get_object_names(class_count, objects, path), ())
    weights.pop('criterion.empty_weight', None)  # The loss's class weights, which a config sets.
    return common.build_checkpoint(cfg.to_dict(), vocabulary, weights, RENAMES, path)
