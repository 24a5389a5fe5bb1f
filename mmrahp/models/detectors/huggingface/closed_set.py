"""Detectors with a fixed list of classes, such as DETR, RT-DETR and YOLOS."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmrahp.models.detectors.huggingface.base import Candidates, HuggingFaceDetector
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

# The name of COCO's unused category ids.
UNUSED_CLASS = 'n/a'


class ClosedSetDetector(HuggingFaceDetector):
    """The requested names select among its classes."""

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        super().__init__(name, model, processor)
        names = {normalize_name(label): label for label in model.config.id2label.values()}
        self._names_by_key = {k: label for k, label in names.items() if k not in ('', UNUSED_CLASS)}
        self.class_names = tuple(self._names_by_key.values())

    @property
    def post_process(self) -> Callable[..., list[dict[str, Tensor]]]:
        return self.processor.post_process_object_detection

    def compile_names(self, names: tuple[str, ...]) -> Tensor:
        """For each class id, its index in ``names``, or -1."""
        for name in (name for name in names if normalize_name(name) not in self._names_by_key):
            classes = ', '.join(self._names_by_key.values())
            raise InputError(
                f'the detector {self.name} has no class {name!r}; its classes are '
                f'{classes:.1000}{"..." * (len(classes) > 1000)}'
            )
        indices = {normalize_name(name): index for index, name in enumerate(names)}
        id2label = self.model.config.id2label
        keys = (normalize_name(id2label.get(i, '')) for i in range(max(id2label) + 1))
        return torch.tensor([indices.get(key, -1) for key in keys], device=self.model.device)

    def extract_features(self, image: Image.Image) -> Candidates:
        inputs = self.processor(images=image, return_tensors='pt').to(self.model.device)
        outputs = self.model(**inputs)
        [result] = self.post_process(outputs, threshold=0, target_sizes=[image.size[::-1]])
        return Candidates.from_result(result, image)

    def predict_candidates(self, features: Candidates, queries: Tensor) -> Candidates:
        labels = queries[features.labels]
        is_requested = labels >= 0
        return Candidates(*(part[is_requested] for part in features._replace(labels=labels)))
