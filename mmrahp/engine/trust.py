"""The allowlist of components that a checkpoint's config may name.

MMEngine imports and calls any dotted name given as a ``type``, such as ``os.system``, and some of
MMDetection's classes unpickle or execute the files that their arguments name.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmrahp import registry
from mmrahp.utils.errors import InputError

MMRAHP_REGISTRIES = (
    registry.MODELS,
    registry.ENCODERS,
    registry.DETECTORS,
    registry.RELATION_HEADS,
    registry.CLASSIFIERS,
    registry.LOSSES,
    registry.PROMPT_BANKS,
)
#: The components of MMDetection and MMCV that may be built. Add to it to load a model with others.
TRUSTED_PARTS = {
    'ATSSAssigner', 'ATSSVLFusionHead', 'AnchorGenerator', 'BBoxL1Cost', 'BN',
    'BboxOverlaps2D_GLIP', 'BertModel', 'BinaryFocalLossCost', 'ChannelMapper',
    'ClassificationCost', 'CrossEntropyLoss', 'DETRHead', 'DeltaXYWHBBoxCoder',
    'DeltaXYWHBBoxCoderForGLIP', 'FPN', 'FocalLoss', 'FocalLossCost', 'GELU', 'GIoULoss', 'GN',
    'GroundingDINOHead', 'HungarianAssigner', 'IoUCost', 'L1Loss', 'LN', 'MaxIoUAssigner',
    'Pretrained', 'RPNHead', 'RandomSampler', 'ReLU', 'ResNeXt', 'ResNet', 'RoIAlign',
    'Shared2FCBBoxHead', 'SingleRoIExtractor', 'SmoothL1Loss', 'StandardRoIHead',
    'SwinTransformer', 'SyncBN', 'Xavier', 'nms',
}  # fmt: skip


def iterate_nested_cfgs(cfg: Any) -> Iterator[Any]:
    """Every dict within a config, itself included."""
    if isinstance(cfg, Mapping):
        yield cfg
        cfg = list(cfg.values())
    if isinstance(cfg, list | tuple):
        for item in cfg:
            yield from iterate_nested_cfgs(item)


def validate_components(model: Mapping, path: str | Path) -> None:
    """Raise if the config ``model``, read from ``path``, names an untrusted type or scope."""
    for cfg in iterate_nested_cfgs(model):
        if cfg.get('_scope_', 'mmrahp') not in ('mmrahp', 'mmdet'):
            raise InputError(f'{path}: its config names the scope {cfg["_scope_"]!r}')
        if 'type' in cfg and not _is_trusted(str(cfg['type'])):
            raise InputError(
                f'{path}: its config names {cfg["type"]!r}. If you trust that component, '
                'import the module that registers it (--import MODULE), or add it to '
                'mmrahp.engine.trust.TRUSTED_PARTS'
            )


def _is_trusted(name: str) -> bool:
    is_registered = any(child.is_registered(name) for child in MMRAHP_REGISTRIES)
    return is_registered or name.removeprefix('mmdet.') in TRUSTED_PARTS
