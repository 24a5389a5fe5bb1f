"""Hierarchical prompt tuning of CLIP, with its baselines and protocols."""

from typing import Any

__all__ = ['PhotoClassifier']


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not load torch.
    if name != 'PhotoClassifier':
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    from .classifier import PhotoClassifier

    return PhotoClassifier
