"""The object detectors of transformers, as a source of boxes for any model that does PredCls."""

from mmrahp.models.detectors.huggingface.base import HuggingFaceDetector
from mmrahp.models.detectors.huggingface.loading import load_detector

__all__ = ['HuggingFaceDetector', 'load_detector']
