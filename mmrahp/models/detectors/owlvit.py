"""Frozen OWL-ViT with a small learned correction of its logits."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from mmrahp.encoders.owlvit import OwlViT, Patches, get_owlvit
from mmrahp.encoders.patch_cache import cached_patches
from mmrahp.models.detectors.base import Detections, Detector, get_input_objects
from mmrahp.models.detectors.owlvit_adapter import (
    OwlViTAdapter,
    Queries,
    compute_detection_loss,
)
from mmrahp.models.vocabulary import MemoizingModule, Task
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary, normalize_name

# The summed loss is divided by this typical object count for each image.
OBJECTS_PER_IMAGE = 8


@DETECTORS.register_module()
class OwlViTDetector(MemoizingModule, Detector):
    """Its objects also have ``occupancy`` [m, m]; see :func:`pool_patches`.

    Args:
        name, precision, grid: The arguments of :class:`OwlViT`.
        adapter: The arguments of :class:`OwlViTAdapter`.
        cache_patches: Keep the frozen network's output in the feature cache.
        extra_objects: Names that the default vocabulary adds to the trained ones.

    Attributes:
        repeatable: Make an image's result independent of the batch size, at some cost on a GPU.
    """

    open_vocabulary = True
    repeatable = False

    def __init__(
        self,
        vocabulary: Vocabulary,
        name: str = 'google/owlvit-base-patch32',
        precision: str = 'auto',
        grid: int | None = None,
        adapter: dict | None = None,
        cache_patches: bool = False,
        extra_objects: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.name, self.precision, self.grid = name, precision, grid
        self.cache_patches = cache_patches
        self.extra_objects = set(map(normalize_name, extra_objects))
        self.base_objects = vocabulary.base_objects
        token_dim, self.embed_dim = OwlViT(name, 'float32', torch.device('cpu')).get_dims()
        self.adapter = OwlViTAdapter(token_dim, self.embed_dim, **(adapter or {}))

    @property
    def network(self) -> OwlViT:
        device = self.adapter.correction_weight.device
        return get_owlvit(self.name, self.precision, device, self.grid)

    @property
    def feature_dim(self) -> int:
        return self.embed_dim

    @property
    def batch_size(self) -> int:
        return self.network.batch_size

    def set_feature_caching(self, enabled: bool) -> None:
        self.cache_patches = enabled

    def compile_vocabulary(self, vocabulary: Vocabulary, task: Task) -> Queries | None:
        return None if task == 'predcls' else self._build_queries(tuple(vocabulary.objects))

    def _build_queries(self, names: tuple[str, ...]) -> Queries:
        keys = [normalize_name(name) for name in (*names, *self.base_objects)]
        network = self.network
        vectors = network.encode_text([f'a photo of a {key}' for key in keys]).to(network.device)
        # A vocabulary that lacks some of the extra objects has the others by the user's choice.
        has_all = self.extra_objects.issubset(keys[: len(names)])
        is_extra = [has_all and key in self.extra_objects for key in keys[: len(names)]]
        with torch.autocast(network.device.type, enabled=False):
            return Queries.from_embeddings(vectors[: len(names)], vectors[len(names) :], is_extra)

    def extract_features(self, images: Sequence[Tensor]) -> list[Patches]:
        if self.cache_patches:
            return [cached_patches(self.network, image) for image in images]
        return self.network.encode_images(images, self.repeatable)

    def detect(
        self, features: Patches, queries: Any, sample: SceneGraphSample, task: Task
    ) -> Detections:
        size = features.boxes.new_tensor(sample.img_shape[::-1]).repeat(2)
        if task == 'sgdet':
            return Detections(self.detect_objects(features, queries, size))
        weights, fields = pool_patches(features, sample.gt_instances.bboxes / size)
        class_scores = None
        if task == 'sgcls':
            probabilities = self.adapter(features, queries).sigmoid()
            class_scores = F.normalize(weights @ probabilities, p=1, dim=1)
        objects = get_input_objects(sample, class_scores)
        objects.set_data(fields)
        return Detections(objects)

    def detect_objects(self, patches: Patches, queries: Queries, size: Tensor) -> InstanceData:
        """SGDet on tensors alone, which can be traced. ``size`` is (w, h, w, h)."""
        boxes, labels, scores = self.adapter.select(self.adapter(patches, queries), patches.boxes)
        fields = pool_patches(patches, boxes)[1]
        return InstanceData(bboxes=boxes * size, labels=labels, scores=scores, **fields)

    def compute_losses(
        self, features: Sequence[Patches | None], samples: Sequence[SceneGraphSample]
    ) -> dict[str, Tensor]:
        # Only base names are queried, so a novel object is never a negative example.
        names = self.base_objects
        queries = self.memoize(names, lambda: self._build_queries(names))
        columns = torch.zeros(len(self.vocabulary.objects), dtype=torch.long)
        columns[self.vocabulary.base_object_ids] = torch.arange(len(names))
        correction = self.adapter.compute_correction(queries.keys)
        total = 0 * correction.float().sum()  # DDP needs a gradient for every weight.
        for patches, sample in zip(features, samples):
            if patches is not None:
                boxes, labels = sample.gt_instances.bboxes, sample.gt_instances.labels
                boxes = boxes / boxes.new_tensor(sample.img_shape[::-1]).repeat(2)
                logits = self.adapter(patches, queries, correction)
                labels = columns.to(labels)[labels]
                total = total + compute_detection_loss(logits, patches.boxes, boxes, labels)
        return {'loss_detection': total / (OBJECTS_PER_IMAGE * len(samples))}


def pool_patches(patches: Patches, boxes: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Pool the patches whose predicted boxes overlap ``boxes`` [m, 4], which are in 0..1.

    Returns:
        The pooling weights [m, patches], and the objects' fields. ``features`` [m, d] is the
        pooled embedding minus the image's mean. ``occupancy`` [m, m] is the fraction of two
        boxes' intersection whose patches predict the first box.
    """
    overlap = box_iou(boxes, patches.boxes).nan_to_num()
    grid = round(len(patches.boxes) ** 0.5)
    steps = (torch.arange(grid, device=boxes.device) + 0.5) / grid
    centers = torch.stack([steps.repeat(grid), steps.repeat_interleave(grid)], dim=1)
    margin = 0.5 / grid
    inside = (centers >= boxes[:, None, :2] - margin) & (centers <= boxes[:, None, 2:] + margin)
    inside = inside.all(dim=2).float()
    occupancy = (overlap**2 * inside) @ inside.T / (inside @ inside.T).clamp(min=1)
    weights = (15 * overlap).softmax(dim=1)
    features = F.normalize(weights @ patches.embeddings - patches.embeddings.mean(0), dim=1)
    return weights, dict(features=features, occupancy=occupancy)
