"""Importing this package registers the classifiers and their components in ``MODELS``."""

from .baselines import CoCoOp, CoOp, MaPLe, ZeroShotCLIP
from .context import ContextTextEncoder
from .hierarchical import HierarchicalTextEncoder
from .hpt import HPT, DualPathHead, PromptedImageEncoder

__all__ = [
    'HPT',
    'CoCoOp',
    'CoOp',
    'ContextTextEncoder',
    'DualPathHead',
    'HierarchicalTextEncoder',
    'MaPLe',
    'PromptedImageEncoder',
    'ZeroShotCLIP',
]
