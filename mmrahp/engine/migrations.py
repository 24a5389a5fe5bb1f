"""Upgrading checkpoints of earlier format versions as they are read."""

from typing import Any

from mmrahp.engine.trust import iterate_nested_cfgs
from mmrahp.models.data_preprocessors.detector import IMAGENET_MEAN, IMAGENET_STD

#: Prefixes of state-dict keys in version 1 -> in version 2.
RENAMED_KEYS = {
    'adapter.correction_weight': 'detector.adapter.correction_weight',
    'names.centre': 'relation_head.names.center',
    'classifier.entity_adapter.': 'classifier.adapter.entity.',
    'classifier.region_adapter.': 'classifier.adapter.region.',
    'classifier.region_centre': 'classifier.adapter.region_center',
    'classifier.relatedness.': 'classifier.priors.relatedness.linear.',
    'classifier.counts': 'classifier.priors.rarity.counts',
}
#: Constructor keywords in version 1 -> in version 2, by component. None: now read from the model.
RENAMED_ARGUMENTS: dict[str, dict[str, str | None]] = {
    'PairContextHead': dict(look_dropout='feature_dropout', name_width=None, look_width=None),
    **dict.fromkeys(
        ('FixedPromptClassifier', 'RAHPClassifier', 'AdaptedRAHPClassifier', 'TransferClassifier'),
        dict(clip='encoder', text_width=None),
    ),
}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return ``checkpoint`` in the current format. The order of parameters is unchanged."""
    model = (checkpoint.get('config') or {}).get('model')
    if not isinstance(model, dict):
        return checkpoint
    for version, migrate in enumerate((_migrate_version_1, _migrate_version_2), 1):
        if checkpoint.get('format_version') == version:
            checkpoint = {**migrate(checkpoint, model), 'format_version': version + 1}
    return checkpoint


def _migrate_version_2(checkpoint: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Replace a ``PredicateTransfer`` by the parts that keep trained predicates' scores."""
    for cfg in list(iterate_nested_cfgs(model)):
        if cfg.get('type') == 'RAHPClassifier' and cfg.pop('transfer', None):
            priors = {**(cfg.get('priors') or {}), 'novelty': dict(type='NoveltyPrior')}
            cfg.update(priors=priors, keep_trained_prompts=True)
    return checkpoint


def _migrate_version_1(checkpoint: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    weights = checkpoint['state_dict']
    types = {
        cfg.get('type') for cfg in iterate_nested_cfgs(model) if isinstance(cfg.get('type'), str)
    }
    if types & {'OwlViTGenerator', 'AdaptedRAHPClassifier', 'TransferClassifier'}:
        weights = {_rename_key(key): weight for key, weight in weights.items()}
    for cfg in list(iterate_nested_cfgs(model)):
        for old, new in RENAMED_ARGUMENTS.get(str(cfg.get('type')), {}).items():
            if old in cfg and (value := cfg.pop(old)) is not None and new:
                cfg[new] = value
        if cfg.get('type') == 'RECODEClassifier':
            cfg.setdefault('plausibility_filter', False)
        if cfg.get('type') == 'AdaptedRAHPClassifier':
            priors = dict(relatedness=dict(type='RelatednessPrior'))
            cfg.update(type='RAHPClassifier', adapter=dict(type='PromptAdapter'), priors=priors)
    if model.get('type') == 'OwlViTGenerator':
        for key in ('token_width', 'name_width'):
            model.get('adapter', {}).pop(key, None)
    if normalization := (model.get('detector') or {}).pop('input_normalization', None):
        model['data_preprocessor'] = _convert_normalization(normalization, model['type'] == 'VS3')
    return {**checkpoint, 'state_dict': weights}


def _rename_key(key: str) -> str:
    old = next((prefix for prefix in RENAMED_KEYS if key.startswith(prefix)), None)
    return key.replace(old, RENAMED_KEYS[old], 1) if old else key


def _convert_normalization(old: dict[str, Any], default_bgr: bool) -> dict[str, Any]:
    """Version 1 has the statistics in RGB order; MMEngine has them in the output's order."""
    step = -1 if old.get('bgr', default_bgr) else 1
    mean, std = old.get('mean', IMAGENET_MEAN), old.get('std', IMAGENET_STD)
    padding = dict(pad_size_divisor=old['size_divisor']) if 'size_divisor' in old else {}
    return dict(mean=list(mean[::step]), std=list(std[::step]), rgb_to_bgr=step < 0, **padding)
