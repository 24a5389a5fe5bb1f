"""What all of transformers' detectors have in common."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms

from mmrahp.models.detectors.owlvit_adapter import NMS_CANDIDATE_COUNT
from mmrahp.models.vocabulary import MEMO_CAPACITY
from mmrahp.structures.graph import SceneObject

MAX_OBJECTS = 30


class Candidates(NamedTuple):
    """``boxes`` [m, 4] in 0..1, indices into the names as ``labels`` [m], and ``scores`` [m]."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor

    @classmethod
    def from_class_scores(cls, boxes: Tensor, class_scores: Tensor) -> Candidates:
        """The best combinations of ``boxes`` [m, 4] and names, by ``class_scores`` [m, c]."""
        scores, indices = class_scores.flatten().topk(
            min(NMS_CANDIDATE_COUNT, class_scores.numel())
        )
        class_count = class_scores.shape[1]
        return cls(boxes[indices // class_count], indices % class_count, scores)

    @classmethod
    def from_result(cls, result: dict[str, Tensor], image: Image.Image) -> Candidates:
        """From a processor's result for ``image``, whose boxes are in pixels."""
        boxes = result['boxes'] / result['boxes'].new_tensor(image.size * 2)
        return cls(boxes, result['labels'], result['scores'])


class HuggingFaceDetector(ABC):
    """A frozen model and its processor. Detection changes neither, so threads may share one.

    Attributes:
        class_names: A closed-set detector's classes; None if it detects by any name.
        default_threshold: The score from which transformers reports its detections.
    """

    #: Models that predict a set have few duplicates, so NMS may keep close objects.
    nms_iou: ClassVar[float] = 0.7
    class_names: Sequence[str] | None = None

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        self.name, self.model, self.processor = name, model, processor
        parameters = inspect.signature(self.post_process).parameters
        self.default_threshold: float = parameters['threshold'].default
        self._get_queries = lru_cache(MEMO_CAPACITY)(self.compile_names)

    @property
    def post_process(self) -> Callable[..., list[dict[str, Tensor]]]:
        return self.processor.post_process_grounded_object_detection

    def compile_names(self, names: tuple[str, ...]) -> Any:
        """The ``queries`` of :meth:`predict_candidates`, which serve any image."""
        return names

    @abstractmethod
    def extract_features(self, image: Image.Image) -> Any:
        """Compute all that does not depend on the names."""

    @abstractmethod
    def predict_candidates(self, features: Any, queries: Any) -> Candidates: ...

    @torch.no_grad()
    def detect(
        self, features: Any, names: Sequence[str], size: tuple[int, int]
    ) -> list[SceneObject]:
        """The best objects, in an image of (width, height) ``size``."""
        boxes, labels, scores = self.predict_candidates(features, self._get_queries(tuple(names)))
        boxes = boxes.clamp(0, 1)
        indices = (boxes[:, 2:] > boxes[:, :2]).all(dim=1).nonzero()[:, 0]
        kept = batched_nms(boxes[indices], scores[indices], labels[indices], self.nms_iou)
        indices = indices[kept[:MAX_OBJECTS]]
        # A confident detection scores 0.3 with OWL-ViT and 0.99 with DETR. Shifting the logits, so
        # that each one's default threshold becomes 0.5, lets one relation threshold serve all.
        scores = (scores.logit() - scores.new_tensor(self.default_threshold).logit()).sigmoid()
        columns = labels, boxes * boxes.new_tensor(size * 2), scores
        return [
            SceneObject(names[label], tuple(box), score)
            for label, box, score in zip(*(column[indices].tolist() for column in columns))
        ]
