"""Finding the candidate super pairs for the maximum of Eq. 7, without scoring all descriptions."""

import torch
from torch import Tensor

from mmrahp.encoders.precision import FrozenLinear
from mmrahp.models.classifiers.chunking import gather_rows
from mmrahp.prompts.encoding import EncodedBank

# Each predicate's top candidate is scored exactly; then more candidates of the top predicates.
TOP_PREDICATE_COUNT = 8
CANDIDATE_COUNT = 12
# Below this, scoring everything in large products is as fast as gathering the shortlist's prompts.
MIN_SUPER_PAIRS = 64


class Shortlist:
    """Estimates Eq. 6 as if all of a triplet's descriptions were selected.

    That score is linear in R, so each triplet's prompts collapse into one vector, and one product
    replaces 1 + 2 L. Shapes: n pairs, P predicates, J super pairs.
    """

    def __init__(self, bank: EncodedBank, alpha: float) -> None:
        self.shape = bank.entity.shape[:2]
        mixed = torch.empty(bank.entity.shape, device=bank.entity.device)
        for predicate_id, (entity, index) in enumerate(
            zip(bank.entity.detach(), bank.region_index)
        ):
            regions = gather_rows(bank.regions.detach(), index)
            count = (index >= 0).sum(dim=1, keepdim=True)
            mean = (((index >= 0) / count.clamp(min=1))[:, None] @ regions)[:, 0]
            mixed[predicate_id] = entity.lerp(mean, alpha * (count > 0))
        self._product = FrozenLinear(mixed.flatten(0, 1), None)

    @staticmethod
    def is_applicable(bank: EncodedBank) -> bool:
        """False for descriptions that all super pairs share, since those are scored only once."""
        return bank.region_index.shape[1] >= MIN_SUPER_PAIRS and len(bank.regions) > 0

    @classmethod
    def from_bank(cls, bank: EncodedBank, alpha: float) -> Shortlist:
        """The bank's shortlist, built on first use."""
        if (cls, alpha) not in bank.cache:
            bank.cache[cls, alpha] = cls(bank, alpha)
        return bank.cache[cls, alpha]

    def estimate_scores(self, relation: Tensor) -> Tensor:
        """R [n, d] -> the estimates [n, P, J]."""
        return self._product(relation).unflatten(1, self.shape)

    def select_candidates(self, estimates: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The top predicates [n, m] by ``scores`` [n, P], and their super pairs [n, m, t]."""
        top_predicates = scores.topk(min(TOP_PREDICATE_COUNT, scores.shape[1]), dim=1).indices
        top_estimates = estimates.take_along_dim(top_predicates[..., None], dim=1)
        return top_predicates, top_estimates.topk(CANDIDATE_COUNT, dim=2).indices
