"""The learned correction of OWL-ViT's logits, its loss, and the selection of detections."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou, nms

from mmrahp.encoders.owlvit import Patches

# A novel name uses the correction of the nearest trained name, fading to zero at this cosine.
MIN_TRANSFER_COSINE = 0.5
# A novel name overrides the trained ones at a patch where its pretrained logit reaches
# OVERRIDE_MIN_LOGIT and exceeds theirs by OVERRIDE_MARGIN.
OVERRIDE_MIN_LOGIT = -2.0
OVERRIDE_MARGIN = 1.0
# Where a novel name has the highest pretrained logit, it keeps that logit minus this.
OVERRIDE_PENALTY = 0.5
# Default extra classes need `score >= 0.25` to limit false positives.
EXTRA_OBJECT_MIN_LOGIT = -1.8
NMS_CANDIDATE_COUNT = 400
NMS_IOU = 0.5


class Queries(NamedTuple):
    """The c object names to detect.

    Attributes:
        vectors: The detector's unit text embeddings [c, d].
        keys: The input of the correction, [c, d]; zero for a name far from every trained one.
        is_novel: [c], true for a name that was not trained on.
        is_extra: [c], true for a novel name that only the default vocabulary adds.
    """

    vectors: Tensor
    keys: Tensor
    is_novel: Tensor
    is_extra: Tensor

    @classmethod
    def from_embeddings(cls, vectors: Tensor, trained: Tensor, is_extra: Sequence[bool]) -> Queries:
        """From the embeddings of the names [c, d] and of the trained names [t, d]."""
        center = trained.mean(dim=0) if len(trained) > 1 else 0
        trained = F.normalize(trained - center, dim=1)
        cosines, nearest = (F.normalize(vectors - center, dim=1) @ trained.T).max(dim=1)
        weights = ((cosines - MIN_TRANSFER_COSINE) / (1 - MIN_TRANSFER_COSINE)).clamp(0, 1)
        is_novel = cosines < 0.999
        keys = weights[:, None] * trained[nearest]
        return cls(vectors, keys, is_novel, is_novel & is_novel.new_tensor(is_extra))


class OwlViTAdapter(nn.Module):
    """Corrects each name's logit by a linear function of the patch's token.

    The function is itself linear in the name's embedding, so the weights fit any vocabulary.

    Args:
        max_objects: The maximum number of detections for an image.
        name_dropout: The fraction of names that each training step treats as novel, which
            calibrates the part of the correction that all names share.
        score_power: Scores are probabilities to this power. The probability of being annotated
            underestimates that of being correct.
    """

    def __init__(
        self,
        token_dim: int,
        embed_dim: int,
        max_objects: int = 40,
        name_dropout: float = 0.15,
        score_power: float = 0.7,
    ) -> None:
        super().__init__()
        self.max_objects = max_objects
        self.name_dropout = name_dropout
        self.score_power = score_power
        # For each name: a weight for each entry of the token, then a gain and a bias.
        self.correction_weight = nn.Parameter(torch.zeros(embed_dim + 1, token_dim + 2))

    def compute_correction(self, keys: Tensor) -> Tensor:
        """[c, embed_dim] -> each name's row [c, token_dim + 2]."""
        if self.training:
            keys = keys * (torch.rand_like(keys[:, :1]) >= self.name_dropout)
        return F.pad(keys, (0, 1), value=0.5) @ self.correction_weight

    def forward(
        self, patches: Patches, queries: Queries, correction: Tensor | None = None
    ) -> Tensor:
        """The logits [patches, c]. A training batch shares one ``correction``."""
        if correction is None:
            correction = self.compute_correction(queries.keys)
        pretrained = patches.logits(queries.vectors)
        # The factors act as learning-rate multipliers.
        weights, gain = 0.4 * correction[:, :-2], 0.3 * correction[:, -2]
        logits = pretrained * (1 + gain) + patches.tokens @ weights.T + 3 * correction[:, -1]
        if self.training:
            return logits.float()
        logits = _apply_novel_overrides(logits, pretrained, queries.is_novel).float()
        return logits.masked_fill(queries.is_extra & (logits < EXTRA_OBJECT_MIN_LOGIT), -1e4)

    def select(self, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Per-class NMS with box voting -> boxes [m, 4], labels and scores [m], best first."""
        class_count = logits.shape[1]
        scores, indices = logits.flatten().topk(min(NMS_CANDIDATE_COUNT, logits.numel()))
        scores, labels = scores.sigmoid(), indices % class_count
        boxes = boxes[indices // class_count]
        # With this offset, boxes of different classes never overlap.
        shifted = boxes.double() + 2 * labels[:, None]
        kept = nms(shifted, scores.double(), NMS_IOU)[: self.max_objects]
        votes = (box_iou(shifted[kept], shifted) >= NMS_IOU) * scores
        total = votes.sum(dim=1, keepdim=True)
        merged = torch.where(total > 0, votes @ boxes / total, boxes[kept])
        return merged, labels[kept], scores[kept] ** self.score_power


def _apply_novel_overrides(logits: Tensor, pretrained: Tensor, is_novel: Tensor) -> Tensor:
    """The correction favors trained classes: without this, a zebra is labeled "horse"."""
    novel_logit, novel_id = pretrained.masked_fill(~is_novel, -1e4).max(dim=1, keepdim=True)
    excess = (novel_logit - pretrained - OVERRIDE_MARGIN).clamp(min=0)
    excess = excess * (novel_logit > OVERRIDE_MIN_LOGIT) * ~is_novel
    inherited = logits.masked_fill(excess == 0, -1e4).amax(dim=1, keepdim=True)
    # The correction has also learned that every unannotated class is background.
    is_outscored = novel_logit < pretrained.amax(dim=1, keepdim=True)
    inherited = inherited.maximum(novel_logit.masked_fill(is_outscored, -1e4) - OVERRIDE_PENALTY)
    is_override = torch.arange(logits.shape[1], device=logits.device) == novel_id
    return torch.where(is_override, logits.maximum(inherited), logits - 2 * excess)


def compute_detection_loss(
    logits: Tensor, boxes: Tensor, gt_boxes: Tensor, gt_labels: Tensor
) -> Tensor:
    """Binary cross-entropy, summed over an image's ``logits`` [patches, c].

    Each ground-truth box has one positive patch, chosen by score and IoU. Other patches that
    overlap it are ignored, since NMS removes them.
    """
    overlap = box_iou(boxes, gt_boxes)
    with torch.no_grad():
        alignment, patch = (logits[:, gt_labels].sigmoid() * overlap**4 * (overlap >= 0.3)).max(0)
        targets, weights = torch.zeros_like(logits), torch.ones_like(logits)
        patch_indices, gt_indices = (overlap >= NMS_IOU).nonzero().unbind(1)
        weights[patch_indices, gt_labels[gt_indices]] = 0
        matched = (alignment > 0).nonzero()[:, 0]
        quality = ((overlap[patch[matched], matched] - 0.3) / 0.3).clamp(max=1)
        targets[patch[matched], gt_labels[matched]] = quality.to(targets.dtype)
        weights[patch[matched], gt_labels[matched]] = 1
    return F.binary_cross_entropy_with_logits(logits, targets, weights, reduction='sum')
