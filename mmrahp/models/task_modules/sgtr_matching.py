"""SGTR's graph assembling, triplet matching and indicator losses, for one image.

Q relation queries, E entities, G ground-truth triplets, C classes. An axis of length 2 is the role.
Entities have ``boxes``, as (x1, y1, x2, y2) in 0..1, ``labels``, ``scores`` and ``probabilities``
[E, C]. ``gt`` has the triplets' ``boxes`` [G, 2, 4], ``labels`` [G, 2], and ``entity_indices``
[G, 2], which DETR's matcher assigned to their endpoints. The queries of L decoder layers are
concatenated, layer by layer.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss

from mmrahp.models.relation_heads.sgtr import RelationQueries
from mmrahp.models.task_modules.assignment import solve_assignments

# A class probability p costs COST_BASE ** -p.
COST_BASE = 32.0
# The weight of an unmatched query in the indicators' class loss.
BACKGROUND_WEIGHT = 0.1


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    return box_convert(boxes, 'cxcywh', 'xyxy')


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    return box_convert(boxes, 'xyxy', 'cxcywh')


def compute_giou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """[n, 4] and [m, 4] -> [n, m]; 0 where two boxes of zero area leave it undefined."""
    return generalized_box_iou(boxes1, boxes2).nan_to_num(0)


@torch.no_grad()
def compute_correspondence(
    queries: RelationQueries, entities: InstanceData, ori_shape: tuple[int, int]
) -> Tensor:
    """The matrix M [Q, 2, E]: how well each entity matches each query's subject and object."""
    if queries.assembly_logits is not None:
        return queries.assembly_logits.sigmoid()
    classes = F.normalize(queries.logits.softmax(dim=2)[..., :-1], dim=2)
    cosine = classes @ F.normalize(entities.probabilities, dim=1).T
    query_boxes = cxcywh_to_xyxy(queries.boxes).flatten(0, 1)
    overlap = compute_giou(query_boxes, entities.boxes).view_as(cosine)
    offsets = queries.centers[:, :, None] - xyxy_to_cxcywh(entities.boxes)[:, :2]
    distance = (offsets * offsets.new_tensor(ori_shape[::-1])).abs().sum(dim=3)
    return (entities.scores * cosine) ** 0.6 * overlap.clamp(min=0) / (1 + distance)


def assemble_pairs(
    matrix: Tensor, count: int, all_combinations: bool = False
) -> tuple[Tensor, Tensor]:
    """Pair each query's best subjects and objects: their M and entities, [Q, K, 2] each.

    They are paired by rank or, if ``all_combinations``, in every combination, which squares K.
    """
    ranks = torch.arange(min(count, matrix.shape[2]), device=matrix.device)
    ranks = torch.cartesian_prod(ranks, ranks) if all_combinations else ranks[:, None].expand(-1, 2)
    values, entities = matrix.topk(min(count, matrix.shape[2]), dim=2)
    roles = torch.arange(2, device=matrix.device)
    return values[:, roles, ranks], entities[:, roles, ranks]


@dataclass(frozen=True)
class TripletCriterion:
    """The matching costs and loss weights; the defaults are Visual Genome's.

    Attributes:
        candidates: The number of entity pairs that the matcher considers for each query.
        fit_cost: The weight of the cost 1 - M.
        earlier_rounds: The weight of the auxiliary losses of all decoder layers but the last.
    """

    candidates: int = 25
    centre_cost: float = 0.6
    giou_cost: float = 1.0
    fit_cost: float = 0.01
    class_weight: float = 0.3
    box_weight: float = 0.5
    link_weight: float = 0.5
    earlier_rounds: float = 0.5

    @torch.no_grad()
    def match(
        self,
        queries: RelationQueries,
        predicate_scores: Tensor,
        matrix: Tensor,
        entities: InstanceData,
        gt: InstanceData,
        layer_count: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """Match each layer's queries to triplets one to one, by their best candidate's cost.

        Args:
            predicate_scores: [Q, G], each query's probability of each ground-truth predicate.
            matrix: The correspondence matrix M.

        Returns:
            The indices of the matched queries and of their triplets, [L, m] each.
        """
        match_scores, pairs = assemble_pairs(matrix, self.candidates)
        boxes, gt_boxes = xyxy_to_cxcywh(entities.boxes), xyxy_to_cxcywh(gt.boxes)
        classes = distance = overlap = matrix.new_zeros(())
        for role in range(2):  # Each of the three becomes [Q, K, G].
            indices = pairs[..., role]
            classes = classes + entities.probabilities[:, gt.labels[:, role]][indices]
            distance = distance + torch.cdist(boxes, gt_boxes[:, role], 1)[indices]
            gious = compute_giou(entities.boxes, gt.boxes[:, role])
            overlap = overlap + gious.clamp(min=0)[indices]
        candidate_cost = (
            0.5 * COST_BASE**-classes
            + 0.6 * distance / 2
            + self.giou_cost * COST_BASE**-overlap
            + self.fit_cost * (1 - match_scores.mean(dim=2, keepdim=True))
        )
        center_distance = torch.cdist(queries.centers.flatten(1), gt_boxes[..., :2].flatten(1), 1)
        cost = COST_BASE**-predicate_scores + self.centre_cost * center_distance
        cost += candidate_cost.amin(1)
        costs = cost.float().nan_to_num(1e6).cpu().unflatten(0, (layer_count, -1))
        query_indices, gt_indices = solve_assignments(costs)
        query_indices = query_indices + torch.arange(layer_count)[:, None] * costs.shape[1]
        indices = torch.stack([query_indices, gt_indices]).to(cost.device, non_blocking=True)
        return indices[0], indices[1]

    def compute_losses(
        self,
        queries: RelationQueries,
        query_indices: Tensor,
        gt_indices: Tensor,
        gt: InstanceData,
        entities: InstanceData,
    ) -> dict[str, Tensor]:
        """The losses of the result of :meth:`match`, summed over triplets and weighted layers."""
        layer_count, match_count = query_indices.shape
        query_indices, gt = query_indices.flatten(), gt[gt_indices.flatten()]
        boxes, gt_boxes = queries.boxes[query_indices], xyxy_to_cxcywh(gt.boxes)
        background = queries.logits.shape[2] - 1
        labels = gt.labels.new_full(queries.logits.shape[:2], background)
        labels[query_indices] = gt.labels
        weights = torch.where(labels == background, BACKGROUND_WEIGHT, 1.0).view(layer_count, -1)
        classes = F.cross_entropy(queries.logits.flatten(0, 1), labels.flatten(), reduction='none')
        # This loss is a mean over a layer's queries, so it is scaled to a sum like the others.
        classes = 2 * classes.view_as(weights) * weights / weights.sum(dim=1, keepdim=True)
        overlap = generalized_box_iou_loss(cxcywh_to_xyxy(boxes), gt.boxes)
        losses = {
            'loss_centres': (queries.centers[query_indices] - gt_boxes[..., :2]).abs(),
            'loss_role_cls': self.class_weight * max(match_count, 1) * classes,
            'loss_role_box': self.box_weight * ((boxes - gt_boxes).abs().sum(dim=2) + overlap),
        }
        if queries.assembly_logits is not None:
            losses['loss_links'] = self.link_weight * _compute_assembly_loss(
                queries.assembly_logits[query_indices], gt, entities
            )
        layer_weights = boxes.new_full((layer_count, 1), self.earlier_rounds)
        layer_weights[-1].fill_(1)
        return {
            name: (layer_weights * terms.flatten().unflatten(0, (layer_count, -1))).sum()
            for name, terms in losses.items()
        }


def _compute_assembly_loss(logits: Tensor, gt: InstanceData, entities: InstanceData) -> Tensor:
    """The weighted binary cross-entropy of each of the assembly logits [G, 2, E]."""
    is_overlapping = compute_giou(gt.boxes.flatten(0, 1), entities.boxes).view_as(logits) >= 0.7
    targets = is_overlapping & (entities.labels == gt.labels[..., None])
    targets = targets.scatter(2, gt.entity_indices[..., None], True)
    weights = torch.where(targets, 0.8, 0.2)
    return F.binary_cross_entropy_with_logits(logits, targets.float(), weights, reduction='none')


def suppress_triplets(relations: InstanceData, objects: InstanceData) -> InstanceData:
    """Drop duplicates of a higher-ranked triplet: equal predicate and labels, both GIoUs > 0.8."""
    is_same = compute_giou(objects.bboxes, objects.bboxes) > 0.8
    is_same &= objects.labels[:, None] == objects.labels
    subject_ids, object_ids = relations.pairs.unbind(1)
    is_duplicate = is_same[subject_ids][:, subject_ids] & is_same[object_ids][:, object_ids]
    is_duplicate &= relations.labels[:, None] == relations.labels
    return relations[~is_duplicate.tril(-1).any(dim=1)]
