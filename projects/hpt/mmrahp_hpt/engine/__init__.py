"""Importing this package registers the hooks, the schedule and the metric."""

from .accuracy import Top1Accuracy
from .hooks import ClassSetHook, EpochSeedHook, ProgressHook
from .schedule import WarmupCosineLR

__all__ = ['ClassSetHook', 'EpochSeedHook', 'ProgressHook', 'Top1Accuracy', 'WarmupCosineLR']
