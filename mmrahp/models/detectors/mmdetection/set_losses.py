"""Hungarian matching and the losses of DETR and Grounding DINO, for all decoder layers at once.

MMDetection repeats both for each layer and image, with a dozen device synchronizations each time.
Shapes: L layers, B images, Q queries, and C classes or tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor

from mmrahp.models.detectors.mmdetection.common import denormalize_boxes
from mmrahp.models.task_modules.assignment import assign_columns, solve_assignments
from mmrahp.structures.sample import SceneGraphSample

BOX_COSTS = ('BBoxL1Cost', 'IoUCost')


class QueryMatches(NamedTuple):
    """One image's m matches in each layer, as indices [L, m] on the CPU."""

    queries: Tensor
    objects: Tensor


class MatchCosts:
    """The costs of one image's queries in each layer, for each ground-truth object.

    Args:
        assigner: MMDetection's ``HungarianAssigner``.
        logits: [L, Q, C].
        boxes: [L, Q, 4], normalized (cx, cy, w, h).
        gt: The objects, with the fields that the assigner's costs read.
        use_labels: False omits the class cost, so that no label leaks into SGCls.
    """

    @torch.no_grad()
    def __init__(
        self,
        assigner: Any,
        logits: Tensor,
        boxes: Tensor,
        gt: InstanceData,
        sample: SceneGraphSample,
        use_labels: bool = True,
    ) -> None:
        self.device = logits.device
        self.values = torch.zeros(*logits.shape[:2], 0)
        if not len(gt):
            return
        bboxes = denormalize_boxes(boxes.flatten(0, 1), sample.img_shape)
        queries = InstanceData(scores=logits.flatten(0, 1), bboxes=bboxes)
        costs = [c for c in assigner.match_costs if use_labels or type(c).__name__ in BOX_COSTS]
        total = torch.stack([cost(queries, gt, sample.metainfo) for cost in costs]).sum(dim=0)
        self.values = total.float().nan_to_num(1e6, 1e6, -1e6).cpu().unflatten(0, logits.shape[:2])

    def match_one_to_one(self) -> QueryMatches:
        return QueryMatches(*solve_assignments(self.values))

    def assign_objects(self) -> Tensor:
        """A query [L, objects] for every object, even if there are fewer queries than objects."""
        indices = torch.stack([assign_columns(cost) for cost in self.values])
        return indices.to(self.device, non_blocking=True)


def compute_set_losses(
    head: Any,
    logits: Tensor,
    boxes: Tensor,
    samples: Sequence[SceneGraphSample],
    matches: Sequence[QueryMatches],
    token_targets: Tensor | None = None,
) -> dict[str, Tensor]:
    """The sums over the layers of the three losses of ``head.loss_by_feat_single``.

    Args:
        logits: [L, B, Q, C].
        boxes: [L, B, Q, 4], normalized (cx, cy, w, h).
        token_targets: Each class's tokens [classes, C], if the logits are those of tokens.
    """
    layer_count, image_count, query_count, _ = logits.shape
    layer_starts = torch.arange(layer_count)[:, None] * image_count * query_count
    columns, object_count = [], 0
    for index, (sample, (queries, objects)) in enumerate(zip(samples, matches)):
        rows = layer_starts + index * query_count + queries
        fields = rows, objects + object_count, torch.full_like(rows, index)
        columns.append(torch.stack(fields).flatten(1))
        object_count += len(sample.gt_instances)
    rows, objects, image_ids = torch.cat(columns, dim=1).to(logits.device, non_blocking=True)

    gt_labels = torch.cat([sample.gt_instances.labels for sample in samples])[objects]
    logits = logits.flatten(0, 2)
    if token_targets is None:
        targets = gt_labels.new_full(logits.shape[:1], head.num_classes)
        targets[rows] = gt_labels
    else:
        targets = torch.zeros_like(logits)
        targets[rows] = token_targets[gt_labels]

    # Every layer has the same number of matches, and so the same normalizers.
    positive_count = len(rows) // layer_count
    negative_count = image_count * query_count - positive_count
    counts = logits.new_tensor(
        [positive_count + negative_count * head.bg_cls_weight, positive_count]
    )
    mean_counts = reduce_mean(counts).clamp(min=1)
    class_normalizer = mean_counts[0] if head.sync_cls_avg_factor else counts[0].clamp(min=1)

    sizes = boxes.new_tensor([sample.img_shape[::-1] * 2 for sample in samples])[image_ids]
    gt_boxes = torch.cat([sample.gt_instances.bboxes for sample in samples])[objects]
    boxes, normalizer = boxes.flatten(0, 2)[rows], mean_counts[1]
    return dict(
        loss_cls=head.loss_cls(logits, targets, avg_factor=class_normalizer),
        loss_bbox=head.loss_bbox(boxes, bbox_xyxy_to_cxcywh(gt_boxes / sizes), None, normalizer),
        loss_iou=head.loss_iou(bbox_cxcywh_to_xyxy(boxes) * sizes, gt_boxes, None, normalizer),
    )
