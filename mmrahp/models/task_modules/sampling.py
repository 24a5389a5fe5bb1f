"""Sampling the pairs that a host trains on."""

from dataclasses import dataclass

import torch
from mmengine.structures import InstanceData
from torch import Tensor


@dataclass(frozen=True)
class PairSampler:
    """Samples related pairs, and adds unrelated ones. A limit of None is disabled.

    Attributes:
        total: Unrelated pairs are added up to this many pairs for each image.
        max_related: At most this many related pairs for each image.
        unrelated_ratio: At most this many unrelated pairs for each related one, plus one.
        per_relation: At most this many pairs for one ground-truth relation.
        fixed_unrelated: Draw the same unrelated pairs of an image in every epoch, with both
            directions of a pair together, so that cached union crops are reused.
    """

    total: int | None = None
    max_related: int | None = None
    unrelated_ratio: int | None = None
    per_relation: int = 4
    fixed_unrelated: bool = False

    def __call__(
        self, relations: InstanceData, match_scores: Tensor, is_eligible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Sample one image's pairs.

        Args:
            relations: The ground-truth ``pairs`` and ``labels``.
            match_scores: [ground-truth objects, n], 0 where an object does not match. A pair is
                sampled in proportion to the product of its subject's and its object's score.
            is_eligible: [n], the objects that may form unrelated pairs; all by default.

        Returns:
            Pairs [m, 2] and their predicates [m], -1 for unrelated. A pair with several
            predicates gets one at random.
        """
        count = match_scores.shape[1]
        is_distinct = ~torch.eye(count, dtype=torch.bool, device=match_scores.device)
        subjects, objects = match_scores[relations.pairs].unbind(1)
        weights = (subjects[:, :, None] * objects[:, None] * is_distinct).flatten(1)
        # The largest of these keys are a weighted sample without replacement.
        keys = weights / torch.empty_like(weights).exponential_().clamp(min=1e-12)
        top_keys, flat_ids = keys.topk(min(self.per_relation, count * count), dim=1)
        labels = relations.labels[:, None].expand_as(flat_ids)[top_keys > 0]
        flat_ids = flat_ids[top_keys > 0]

        related, inverse = flat_ids.unique(return_inverse=True)
        order = torch.randperm(len(flat_ids), device=match_scores.device)
        # Of a pair's several predicates, keep the last in this random order.
        ranks = torch.arange(len(order), device=order.device)
        last_ranks = torch.zeros_like(related).scatter_reduce(0, inverse[order], ranks, 'amax')
        selected = _shuffle(order[last_ranks])[: self.max_related]

        if is_eligible is not None:
            is_distinct = is_distinct & is_eligible[:, None] & is_eligible
        unrelated = (is_distinct.flatten() & ~(weights > 0).any(dim=0)).nonzero()[:, 0]
        if self.fixed_unrelated:
            unrelated = _shuffle_deterministically(unrelated, count)
        else:
            unrelated = _shuffle(unrelated)
        if self.total is not None:
            unrelated = unrelated[: max(self.total - len(selected), 0)]
        if self.unrelated_ratio is not None:
            unrelated = unrelated[: self.unrelated_ratio * len(selected) + 1]
        flat_ids = torch.cat([flat_ids[selected], unrelated])
        predicates = torch.cat([labels[selected], torch.full_like(unrelated, -1)])
        return torch.stack([flat_ids // max(count, 1), flat_ids % max(count, 1)], dim=1), predicates

    def sample_gt_pairs(self, relations: InstanceData, count: int) -> tuple[Tensor, Tensor]:
        """As ``__call__``, where the objects are the ``count`` ground-truth ones."""
        return self(relations, torch.eye(count, device=relations.pairs.device))


def _shuffle(values: Tensor) -> Tensor:
    return values[torch.randperm(len(values), device=values.device)]


def _shuffle_deterministically(flat_ids: Tensor, count: int) -> Tensor:
    """Flat indices into [count, count], in a pseudo-random order that depends on ``count`` only."""
    keys = torch.rand(count, count, generator=torch.Generator().manual_seed(count))
    return flat_ids[(keys + keys.T).flatten().to(flat_ids.device)[flat_ids].argsort(stable=True)]
