"""Importing this package registers the datasets, their transforms and their batch sampler."""

from .dataset import BenchmarkDataset, ClassFolders, FullBatchSampler
from .transforms import CenterView, RandomView

__all__ = ['BenchmarkDataset', 'CenterView', 'ClassFolders', 'FullBatchSampler', 'RandomView']
