"""Batch prediction, which implements `mmrahp predict`."""

from mmrahp.apis.batch.run import predict_files
from mmrahp.apis.batch.settings import Settings

__all__ = ['Settings', 'predict_files']
