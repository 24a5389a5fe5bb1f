"""From pairs and their predicates' probabilities to ranked triplets."""

import torch
from mmengine.structures import InstanceData
from torch import Tensor


def list_all_pairs(count: int, device: torch.device | None = None) -> Tensor:
    """Every ordered pair of distinct objects [count * (count - 1), 2], subject by subject."""
    indices = torch.arange(count, device=device)
    return (indices[:, None] != indices).nonzero()


def get_pair_indices(pairs: Tensor, count: int) -> Tensor:
    """The index [n] of each of ``pairs`` [n, 2] in ``list_all_pairs(count)``."""
    subjects, objects = pairs.unbind(1)
    return subjects * (count - 1) + objects - (objects > subjects).long()


def rank_triplets(
    pairs: Tensor,
    probabilities: Tensor,
    object_scores: Tensor,
    top: int = 100,
    predicates_per_pair: int = 1,
) -> InstanceData:
    """Rank by subject score x object score x predicate probability.

    It keeps the best ``top`` triplets with one predicate for each pair, and the best ``top`` with
    any number, so recall at K <= ``top`` is exact with and without the graph constraint.

    Args:
        pairs: [n, 2]. A pair may be repeated.
        probabilities: [n, predicates].
        object_scores: [objects].
        predicates_per_pair: The best ``top`` with at most this many for each pair are kept too.

    Returns:
        A sample's ``pred_relations``, best first.
    """
    count = max(len(object_scores), 1)
    keys, inverse = (pairs[:, 0] * count + pairs[:, 1]).unique(return_inverse=True)
    pairs = torch.stack([keys // count, keys % count], dim=1)
    merged = probabilities.new_zeros(len(pairs), probabilities.shape[1])
    merged.scatter_reduce_(0, inverse[:, None].expand_as(probabilities), probabilities, 'amax')
    scores = merged * object_scores[pairs].prod(dim=1, keepdim=True)
    # The top triplets overall belong to the top pairs.
    max_scores, labels = scores.max(dim=1)
    top_pairs = max_scores.sort(descending=True, stable=True).indices[:top]
    top_scores = scores[top_pairs]
    keep = torch.zeros_like(top_scores, dtype=torch.bool)
    keep.view(-1)[top_scores.flatten().topk(min(top, keep.numel())).indices] = True
    keep[torch.arange(len(top_pairs)), labels[top_pairs]] = True
    if 1 < predicates_per_pair < scores.shape[1]:
        values, predicate_ids = top_scores.topk(predicates_per_pair, dim=1)
        indices = values.flatten().topk(min(top, values.numel())).indices
        keep[indices // predicates_per_pair, predicate_ids.flatten()[indices]] = True
    indices, labels = keep.nonzero().unbind(1)
    order = top_scores[indices, labels].sort(descending=True, stable=True).indices
    pair_indices, labels = top_pairs[indices[order]], labels[order]
    return InstanceData(
        pairs=pairs[pair_indices],
        labels=labels,
        scores=scores[pair_indices, labels],
        predicate_scores=merged[pair_indices, labels],
    )
