"""The fixed-size record of each image that the first stage of an indexed search scans."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from mmrahp.apis.inferencer import ImageFeatures
from mmrahp.apis.search.compression import compress_features
from mmrahp.apis.search.scoring import ScoredPairs, read_scored_pairs, relate_objects
from mmrahp.apis.search.storage import ContentRecord
from mmrahp.models.detectors.owlvit_calibrated import CalibratedOwlViTDetector, CalibratedQueries
from mmrahp.models.generators.region import RegionGenerator
from mmrahp.structures.graph import SceneObject
from mmrahp.structures.names import clean_names
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

OBJECT_COUNT = 24
PAIR_COUNT = 20
# Patches are one object from this IoU, if their best names are equal: a person may fill a chair.
MERGE_IOU = 0.6
# A logit is stored as an int8 multiple of this.
LOGIT_STEP = 1 / 16
# Scales the priority of an object whose name is outside the default vocabulary, such as a garment.
OTHER_NAME_WEIGHT = 0.5
# Scales a pair's priority for each better pair with the same labels, as in a crowd.
REPEATED_LABELS_WEIGHT = 0.3


class Summarizer:
    """Summarizes an image by its most probable objects and pairs, whatever their names.

    Attributes:
        names: The default predicates. Its objects are the default ones, then the detector's
            reference names.
        default_count: The number of default objects.
        dtype: The record, with K objects and M unordered pairs. ``logits`` [objects + 1, K] are the
            calibrated ones of each name, then of the best default name, which is ``labels`` [K].
            ``embeddings`` [K, d] and ``shifts`` [K] give the pretrained logit of any other name.
            ``pairs`` [M, 2] are object indices. ``features`` [M, 2, c] are the relation head's for
            both directions, and ``unions`` [M, d] their U. ``probabilities`` [M, 2] are those of
            the best default predicate. An int8 field has a factor for each vector in ``*_steps``.
    """

    def __init__(self, model: Any) -> None:
        detector = getattr(model, 'detector', None)
        if not (
            isinstance(model, RegionGenerator) and isinstance(detector, CalibratedOwlViTDetector)
        ):
            raise InputError(
                'an index needs a RegionGenerator with its CalibratedOwlViTDetector, such as the '
                f'default model, not a {type(model).__name__} with a {type(detector).__name__}'
            )
        self.model, self.default_count = model, len(clean_names(model.default_objects))
        names = clean_names([*model.default_objects, *detector.reference_objects])
        self.names = Vocabulary(names, model.default_predicates)
        self.dtype = np.dtype(
            [
                ('shifts', '<f4', OBJECT_COUNT),
                ('embeddings_steps', '<f4', OBJECT_COUNT),
                ('features_steps', '<f4', (PAIR_COUNT, 2)),
                ('unions_steps', '<f4', PAIR_COUNT),
                ('probabilities', '<f4', (PAIR_COUNT, 2)),
                ('labels', '<i2', OBJECT_COUNT),
                ('pairs', 'u1', (PAIR_COUNT, 2)),
                ('logits', 'i1', (len(names) + 1, OBJECT_COUNT)),
                ('embeddings', 'i1', (OBJECT_COUNT, detector.embed_dim)),
                ('features', 'i1', (PAIR_COUNT, 2, model.relation_head.out_dim)),
                ('unions', 'i1', (PAIR_COUNT, model.encoder.embed_dim)),
            ],
            align=True,
        )

    @cached_property
    @torch.no_grad()
    def queries(self) -> CalibratedQueries:
        return self.model.detector.compile_vocabulary(self.names, 'sgdet')

    @torch.no_grad()
    def encode_image(self, scene: ImageFeatures) -> ContentRecord:
        """Everything that an index stores of an image."""
        patches = scene.features.detector
        logits = self.model.detector.adapter(patches, self.queries)
        # Calibration suppresses objects without a known name, which the pretrained logits keep.
        objectness = logits.amax(dim=1) + patches.logits(self.queries.vectors).amax(dim=1)
        features = compress_features(scene.features, objectness)
        return ContentRecord(scene.size, self._summarize_image(scene, logits), features)

    def _summarize_image(self, scene: ImageFeatures, patch_logits: Tensor) -> bytes:
        """``patch_logits`` [patches, objects] are the calibrated logits of ``names``."""
        patches, names = scene.features.detector, self.names.objects
        scores = patch_logits.sigmoid()
        scores[:, self.default_count :] *= OTHER_NAME_WEIGHT
        priorities, labels = scores.max(dim=1)
        boxes = patches.boxes.float()
        # A blank image may have too few distinct boxes, so other patches fill the record.
        order = batched_nms(boxes, priorities, labels, MERGE_IOU)
        kept = torch.cat([order, priorities.argsort()])[:OBJECT_COUNT]
        is_merged = (box_iou(boxes[kept], boxes) >= MERGE_IOU) & (labels[kept, None] == labels)
        is_merged[torch.arange(OBJECT_COUNT), kept] = True
        logits = torch.stack([patch_logits[mask].amax(dim=0) for mask in is_merged], dim=1)
        default_logits, default_labels = logits[: self.default_count].max(dim=0)
        logits = torch.cat([logits, default_logits[None]])

        pixel_boxes = boxes[kept] * boxes.new_tensor(scene.size * 2)
        rows = zip(labels[kept].tolist(), pixel_boxes.tolist(), priorities[kept].tolist())
        objects = [SceneObject(names[label], tuple(box), score) for label, box, score in rows]
        vocabulary = self.model.compile_vocabulary(self.names, 'predcls')
        sample = relate_objects(self.model, scene, vocabulary, objects)
        scored = read_scored_pairs(self.model, sample)
        pair_rows = _select_pairs(scored, objects)
        assert scored.batch.union is not None
        fields = {
            'shifts': (patches.shift * patches.scale)[kept, 0],
            'labels': default_labels,
            'logits': (logits / LOGIT_STEP).round().clamp(-127, 127),
            'pairs': scored.pairs[pair_rows[:, 0]],
            'probabilities': scored.probabilities[pair_rows].amax(dim=2),
            **_quantize_vectors('embeddings', (patches.embeddings * patches.scale)[kept]),
            **_quantize_vectors('features', scored.batch.features[pair_rows]),
            **_quantize_vectors('unions', scored.batch.union[pair_rows[:, 0]]),
        }
        record = np.zeros((), self.dtype)
        for name, values in fields.items():
            record[name] = values.cpu().numpy()
        return record.tobytes()


def _select_pairs(scored: ScoredPairs, objects: list[SceneObject]) -> Tensor:
    """The rows [PAIR_COUNT, 2] in ``scored`` of both directions of the best unordered pairs."""
    assert scored.batch.reverse is not None
    reverse = scored.batch.reverse.cpu()
    forward = (scored.pairs[:, 0] < scored.pairs[:, 1]).nonzero()[:, 0]
    rows = torch.stack([forward, reverse[forward]], dim=1)
    object_scores = torch.tensor([item.score for item in objects])[scored.pairs[forward]]
    # The root favors confident objects, since a query may name an improbable predicate.
    priorities = object_scores.prod(dim=1) * scored.probabilities[rows].amax(dim=(1, 2)).sqrt()
    counts: Counter[frozenset[str]] = Counter()
    order = priorities.argsort(descending=True, stable=True)
    repeats = []
    for pair in scored.pairs[forward[order]].tolist():
        labels = frozenset(objects[index].label for index in pair)
        repeats.append(counts[labels])
        counts[labels] += 1
    priorities[order] *= REPEATED_LABELS_WEIGHT ** torch.tensor(repeats)
    return rows[priorities.topk(PAIR_COUNT).indices]


def _quantize_vectors(name: str, vectors: Tensor) -> dict[str, Tensor]:
    """``vectors`` [..., d] -> codes [..., d] within -127..127, and each one's step [...]."""
    steps = (vectors.float().abs().amax(dim=-1) / 127).clamp(min=1e-12)
    return {name: (vectors / steps[..., None]).round(), f'{name}_steps': steps}
