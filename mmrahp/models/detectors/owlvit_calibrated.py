"""Frozen OWL-ViT whose scores are calibrated by one function that all object names share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_area

from mmrahp.encoders.owlvit import Patches
from mmrahp.models.detectors.owlvit import OwlViTDetector
from mmrahp.models.detectors.owlvit_adapter import NMS_IOU, OwlViTAdapter, Queries
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary, normalize_name

CANDIDATES_PER_NAME = 32
COMPETITORS_PER_PATCH = 6
# The upper bound of a name's logit at a patch that is not among its candidates.
MAX_BACKGROUND_LOGIT = -5.0
# Names whose embeddings reach this cosine are the same name.
SAME_NAME_COSINE = 0.999
# A competitor's logit is reduced by this times its similarity, so that synonyms do not compete.
SIMILARITY_DISCOUNT = 6.0
FEATURE_COUNT = 18
HIDDEN_DIM = 32


class CalibratedQueries(NamedTuple):
    """The c names to detect, and the r reference names, of which the first t are trained.

    Attributes:
        vectors: The names' unit text embeddings [c, d].
        reference_vectors: The reference names' [r, d].
        similarities: The cosines [c, r] of both, centered on the trained names' mean.
        trained: The adapter's queries for the t trained names.
    """

    vectors: Tensor
    reference_vectors: Tensor
    similarities: Tensor
    trained: Queries


class Candidates(NamedTuple):
    """The k best patches for each of c names, best first.

    Attributes:
        initial_logits: The uncalibrated logits [c, patches] that rank the patches.
        patch_indices: [c, k].
        features: The calibrator's input [c, k, FEATURE_COUNT]; the first is the initial logit.
    """

    initial_logits: Tensor
    patch_indices: Tensor
    features: Tensor


class CalibratedAdapter(OwlViTAdapter):
    """Scores a name by comparing it with fixed reference names, never with other queried names.

    The inherited correction scores only the trained names. The ``calibrator`` receives neither
    a text embedding nor a patch token, so it cannot memorize the classes that it is fitted on.
    """

    def __init__(
        self, token_dim: int, embed_dim: int, max_objects: int, initial_logit_weight: float
    ) -> None:
        super().__init__(token_dim, embed_dim, max_objects, name_dropout=0, score_power=1)
        self.initial_logit_weight = initial_logit_weight
        self.calibrator = nn.Sequential(
            nn.Linear(FEATURE_COUNT, HIDDEN_DIM),
            nn.SiLU(),
            nn.Linear(HIDDEN_DIM, HIDDEN_DIM),
            nn.SiLU(),
            nn.Linear(HIDDEN_DIM, 1),
        )

    def forward(self, patches: Patches, queries: CalibratedQueries) -> Tensor:  # type: ignore[override]
        """The calibrated logits [patches, c]."""
        initial_logits, patch_indices, features = self.compute_candidates(patches, queries)
        logits = self.calibrator(features)[..., 0].float()
        logits = logits + self.initial_logit_weight * (features[..., 0] - logits)
        return initial_logits.clamp(max=MAX_BACKGROUND_LOGIT).scatter(1, patch_indices, logits).T

    def compute_candidates(self, patches: Patches, queries: CalibratedQueries) -> Candidates:
        similarities = queries.similarities
        pretrained = patches.logits(queries.vectors).float().T
        references = patches.logits(queries.reference_vectors).float()
        adapted = super().forward(patches, queries.trained)
        trained_count = len(queries.trained.vectors)
        corrections = adapted - references[:, :trained_count]

        # A name starts with the correction of its nearest trained name, weighted by their cosine.
        nearest_cosines, nearest_ids = similarities[:, :trained_count].max(dim=1)
        nearest_cosines = nearest_cosines[:, None]
        nearest_corrections = corrections.T[nearest_ids]
        initial_logits = pretrained + nearest_cosines.clamp(min=0) ** 2 * nearest_corrections
        top_logits, indices = initial_logits.topk(min(CANDIDATES_PER_NAME, len(patches.boxes)))
        logits = pretrained.gather(1, indices)

        best_adapted, best_ids = adapted.max(dim=1)
        best_pretrained = references.gather(1, best_ids[:, None])[:, 0]
        boxes = patches.boxes.float()
        columns = (
            top_logits,
            logits,
            pretrained.amax(dim=1, keepdim=True),
            pretrained.mean(dim=1, keepdim=True),
            top_logits[:, :1],
            nearest_cosines,
            (nearest_cosines >= SAME_NAME_COSINE).float(),
            nearest_corrections.gather(1, indices),
            logits - references.T[nearest_ids].gather(1, indices),
            best_adapted[indices],
            logits - best_pretrained[indices],
            similarities.gather(1, best_ids[indices]),
            *_compare_with_competitors(logits, indices, references, similarities),
            (box_area(boxes) + 1e-5).log()[indices],
            *_compute_overlap_features(boxes, indices, top_logits),
        )
        features = torch.stack([column.expand_as(logits) for column in columns], dim=2)
        return Candidates(initial_logits, indices, features)


def _compare_with_competitors(
    logits: Tensor, patch_indices: Tensor, references: Tensor, similarities: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compare candidates' pretrained ``logits`` [c, k] with the ``references`` [patches, r].

    A name does not compete with itself, so it need not be a reference name.

    Returns:
        The margin over the best other reference name, the similarity to that name, and the
        margin after `SIMILARITY_DISCOUNT`, each [c, k].
    """
    top_logits, top_ids = references.topk(min(COMPETITORS_PER_PATCH, references.shape[1]))
    ids = top_ids[patch_indices]
    cosines = similarities.gather(1, ids.flatten(1)).view_as(ids)
    competitors = top_logits[patch_indices].masked_fill(cosines >= SAME_NAME_COSINE, -20)
    best_logits, best_ranks = competitors.max(dim=2, keepdim=True)
    discounted = (competitors - SIMILARITY_DISCOUNT * cosines).amax(dim=2)
    return logits - best_logits[..., 0], cosines.gather(2, best_ranks)[..., 0], logits - discounted


def _compute_overlap_features(
    boxes: Tensor, patch_indices: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Compare each name's candidates [c, k] with each other. ``boxes`` is [patches, 4].

    Returns:
        The containment [c, k] of a box in a higher-scoring one, or the reverse, where NMS keeps
        both: OWL-ViT also detects parts and groups. And the log of the summed scores [c, k] of
        the boxes that NMS merges with it.
    """
    # Computed for each axis, which is several times faster than `box_iou` of all patches.
    x1, y1, x2, y2 = (coordinate[patch_indices] for coordinate in boxes.unbind(1))
    widths, heights = (
        (high[:, :, None].minimum(high[:, None]) - low[:, :, None].maximum(low[:, None])).relu()
        for low, high in ((x1, x2), (y1, y2))
    )
    intersections, areas = widths * heights, (x2 - x1) * (y2 - y1) + 1e-8
    containment = intersections / areas[:, :, None].minimum(areas[:, None])
    unions = areas[:, :, None] + areas[:, None] - intersections
    is_merged = (intersections >= NMS_IOU * unions).float()
    # The weight is continuous, so rounding errors in tied logits cannot change a score.
    weights = (logits[:, None] - logits[:, :, None]).clamp(0, 1) * (1 - is_merged)
    support = (is_merged * logits.sigmoid()[:, None]).sum(dim=2)
    return (containment * weights).amax(dim=2), (support + 1e-4).log()


@DETECTORS.register_module()
class CalibratedOwlViTDetector(OwlViTDetector):
    """A score estimates the probability that the box has its name, with an IoU of at least 0.5.

    It does not depend on the other names in the vocabulary. The weights are frozen;
    ``tools/calibrate_detector.py`` fits them.

    Args:
        trained_objects: The names on which ``adapter.correction_weight`` was trained.
        reference_objects: Further names that compete with every queried name, so that an object
            is not given the nearest trained name. Changing either list requires refitting.
        max_objects: The maximum number of detections for an image.
        initial_logit_weight: Interpolates between the calibrated logits (0) and the initial ones
            (1), which favor the objects that VRD's relations mention. Above 0, VRD's SGDet
            recall rises, but scores underestimate the probability, most for untrained names.
        name, precision, grid, cache_patches: As for :class:`OwlViTDetector`.
    """

    adapter: CalibratedAdapter

    def __init__(
        self,
        trained_objects: Sequence[str],
        reference_objects: Sequence[str] = (),
        max_objects: int = 40,
        initial_logit_weight: float = 0.0,
        name: str = 'google/owlvit-base-patch32',
        precision: str = 'auto',
        grid: int | None = None,
        cache_patches: bool = False,
    ) -> None:
        if len(trained_objects) < 2:
            raise ValueError(f'trained_objects needs at least 2 names, not {trained_objects!r}')
        if not 0 <= initial_logit_weight <= 1:
            raise ValueError(f'initial_logit_weight must be in 0..1, not {initial_logit_weight}')
        vocabulary = Vocabulary(trained_objects, ())
        super().__init__(vocabulary, name, precision, grid, cache_patches=cache_patches)
        names = map(normalize_name, (*self.base_objects, *reference_objects))
        self.reference_objects = tuple(dict.fromkeys(names))
        self.adapter = CalibratedAdapter(
            *self.network.get_dims(), max_objects, initial_logit_weight
        )
        self.requires_grad_(False)

    def _build_queries(self, names: tuple[str, ...]) -> CalibratedQueries:  # type: ignore[override]
        trained = super()._build_queries(self.base_objects)
        texts = [f'a photo of a {normalize_name(n)}' for n in (*names, *self.reference_objects)]
        vectors = self.network.encode_text(texts).to(self.network.device)
        centered = F.normalize(vectors - trained.vectors.mean(dim=0), dim=1)
        count = len(names)
        with torch.autocast(vectors.device.type, enabled=False):
            similarities = centered[:count] @ centered[count:].T
        return CalibratedQueries(vectors[:count], vectors[count:], similarities, trained)

    def compute_losses(
        self, features: Sequence[Any], samples: Sequence[SceneGraphSample]
    ) -> dict[str, Tensor]:
        return {}
