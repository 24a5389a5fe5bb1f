"""RAHP's hierarchical scores (Eq. 3 to 7), batched over ragged prompt lists.

Shapes: n pairs, P predicates, J super pairs, L descriptions at most, width d.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.models.classifiers.chunking import (
    GPU_ELEMENTS,
    build_scoring_function,
    gather_rows,
    list_chunks,
    select_pair_features,
)
from mmrahp.models.classifiers.dense_search import find_best_super_pairs, supports_dense_search
from mmrahp.models.classifiers.shortlist import Shortlist
from mmrahp.prompts.encoding import EncodedBank

# Bounds each temporary tensor, and so the memory, whatever the size of the bank.
CHUNK_ELEMENTS = 2**22
PAIRS_PER_CHUNK = 256
# Prompts gathered for single pairs are used once, so they should stay in the CPU's cache.
GATHERED_ELEMENTS = 2**19


class BestMatches(NamedTuple):
    """For each pair and predicate, the super pair that scores best.

    Attributes:
        scores, super_pairs: S and its j, [n, P].
        regions: The selected rows of ``bank.regions`` [n, P, k], with -1 for padding.
    """

    scores: Tensor
    super_pairs: Tensor
    regions: Tensor


@dataclass(frozen=True)
class HierarchicalScorer:
    """Scores pairs against a bank.

    Attributes:
        k: The number of selected descriptions; None selects all (no dynamic selection).
        alpha: The weight of the region score. 0 disables the region prompts, 1 the entity
            prompts. A triplet without descriptions has its entity score alone.
        exact: If false, the maximum over a large bank's super pairs covers a :class:`Shortlist`.
            Each score is then Eq. 6 of a real super pair, so it may be too low, but not too high.
    """

    k: int | None = 3
    alpha: float = 0.25
    exact: bool = True

    def __call__(
        self,
        relation: Tensor,
        selector: Tensor,
        bank: EncodedBank,
        super_pairs: Tensor | None = None,
    ) -> Tensor:
        """The scores S [n, P].

        Args:
            relation: Unit R [n, d], which scores.
            selector: Unit U [n, d], which only selects. It may be ``relation`` itself.
            super_pairs: Each pair's own j [n], in place of the maximum over all j.
        """
        if super_pairs is None:
            matches = self.search(relation, selector, bank)
        elif torch.jit.is_tracing():
            return self._score_traceable(relation, selector, bank, super_pairs)
        elif relation.is_cpu:
            return self._score_grouped(relation, selector, bank, super_pairs)
        else:  # Grouping the pairs would make the host wait for the device.
            candidates = super_pairs[:, None].expand(-1, len(bank.entity))
            matches = self._score_super_pairs(relation, selector, bank, candidates)
        inputs = (relation, bank.entity, bank.regions)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return self._rescore_with_gradient(relation, bank, matches)
        return matches.scores

    @torch.no_grad()
    def search(self, relation: Tensor, selector: Tensor, bank: EncodedBank) -> BestMatches:
        """Eq. 7, without a gradient."""
        if self.exact or not self.alpha or not Shortlist.is_applicable(bank):
            return self._search_all(relation, selector, bank)
        shortlist = Shortlist.from_bank(bank, self.alpha)
        results = []
        for indices in list_chunks(len(relation), PAIRS_PER_CHUNK):
            features = select_pair_features(relation, selector, indices)
            estimates = shortlist.estimate_scores(features[0])
            matches = self._score_super_pairs(*features, bank, estimates.max(dim=2).indices)
            # The order of the top predicates matters most, so they get more candidates.
            top_predicates, candidates = shortlist.select_candidates(estimates, matches.scores)
            refined = self._search_candidates(*features, bank, top_predicates, candidates)
            pair_indices = torch.arange(len(estimates), device=relation.device)[:, None]
            for tensor, values in zip(matches, refined):
                tensor[pair_indices, top_predicates] = values
            results.append(matches)
        return BestMatches(*map(torch.cat, zip(*results)))

    def _search_all(self, relation: Tensor, selector: Tensor, bank: EncodedBank) -> BestMatches:
        if self.alpha and len(relation) and supports_dense_search(bank):
            best = find_best_super_pairs(relation, selector, bank, self.k, self.alpha)
            return self._score_super_pairs(relation, selector, bank, best)
        count, (predicate_count, super_pair_count, width) = len(relation), bank.entity.shape
        per_predicate = max(super_pair_count, bank.region_index[0].numel())
        max_elements = CHUNK_ELEMENTS if relation.is_cpu else GPU_ELEMENTS
        step = max_elements // (max(width // 2, min(count, PAIRS_PER_CHUNK), 1) * per_predicate)
        result = self._allocate_matches(relation, bank, predicate_count)
        for predicate_ids in list_chunks(predicate_count, step):
            index = self._get_region_index(bank)[predicate_ids]
            entities = build_scoring_function(bank.entity[predicate_ids], count)
            regions = build_scoring_function(gather_rows(bank.regions, index), count)
            for indices in list_chunks(count, PAIRS_PER_CHUNK):
                features = select_pair_features(relation, selector, indices)
                region, region_count, region_ids = self._score_regions(*features, regions, index)
                mixed = self._mix_scores(entities(features[0]), region, region_count)
                for tensor, best in zip(result, _select_best(mixed, region_ids)):
                    tensor[indices, predicate_ids] = best
        return result

    def _score_super_pairs(
        self, relation: Tensor, selector: Tensor, bank: EncodedBank, super_pairs: Tensor
    ) -> BestMatches:
        """Eq. 6 at one j for each pair and predicate, ``super_pairs`` [n, P]."""
        predicate_ids = torch.arange(len(bank.entity), device=relation.device)
        return self._search_candidates(
            relation, selector, bank, predicate_ids.expand_as(super_pairs), super_pairs[..., None]
        )

    @torch.no_grad()
    def _search_candidates(
        self,
        relation: Tensor,
        selector: Tensor,
        bank: EncodedBank,
        predicate_ids: Tensor,
        candidates: Tensor,
    ) -> BestMatches:
        """The best of the super pairs ``candidates`` [n, m, t], for ``predicate_ids`` [n, m]."""
        index = self._get_region_index(bank)
        index = index.expand(-1, bank.entity.shape[1], -1)[predicate_ids[..., None], candidates]
        max_elements = GATHERED_ELEMENTS if relation.is_cpu else GPU_ELEMENTS
        step = max_elements // max(1, index.shape[1:].numel() * relation.shape[1])
        stacked = torch.stack([relation] if selector is relation else [relation, selector], dim=1)
        prompts = bank.entity.flatten(0, 1)
        triplets = (predicate_ids[..., None] * bank.entity.shape[1] + candidates).flatten(1)
        entity = relation.new_empty(len(candidates), 1, triplets.shape[1])
        products = relation.new_empty(*stacked.shape[:2], index.shape[1:].numel())
        for indices in list_chunks(len(relation), step):
            entity[indices] = relation[indices, None] @ F.embedding(triplets[indices], prompts).mT
            regions = gather_rows(bank.regions, index[indices].flatten(1))
            products[indices] = stacked[indices] @ regions.mT
        cosines = products[:, 0].view(index.shape), products[:, -1].view(index.shape)
        region, region_count, region_ids = self._average_selected(*cosines, index)
        mixed = self._mix_scores(entity.view(candidates.shape), region, region_count)
        best = _select_best(mixed, region_ids)
        return best._replace(super_pairs=candidates.gather(2, best.super_pairs[..., None])[..., 0])

    def _rescore_with_gradient(
        self, relation: Tensor, bank: EncodedBank, matches: BestMatches
    ) -> Tensor:
        """Only the selected prompts have a gradient, so only they are scored again."""
        predicate_ids = torch.arange(len(bank.entity), device=relation.device)
        entity = bank.entity[predicate_ids, matches.super_pairs]
        region = torch.zeros_like(entity)
        for region_ids in matches.regions.unbind(-1):
            region = region + gather_rows(bank.regions, region_ids) * (region_ids >= 0)[..., None]
        count = (matches.regions >= 0).sum(-1, keepdim=True)
        mixed = self._mix_scores(entity, region / count.clamp(min=1), count)
        return torch.einsum('nd,npd->np', relation, mixed)

    def _score_grouped(
        self, relation: Tensor, selector: Tensor, bank: EncodedBank, super_pairs: Tensor
    ) -> Tensor:
        """The scores at given super pairs, with one product for all the pairs that share one."""
        groups = [(j, (super_pairs == j).nonzero()[:, 0]) for j in super_pairs.unique().tolist()]
        if not groups:
            return relation @ bank.entity[:, 0].T
        order = torch.cat([indices for _, indices in groups]).argsort()
        prompts = bank.entity.unbind(1)
        entity = torch.cat([relation[indices] @ prompts[j].T for j, indices in groups])[order]
        region_index = self._get_region_index(bank)
        if region_index.shape[1] == 1:
            order = torch.arange(len(relation))
            groups = [(0, order)]
        regions, counts = [], []
        for j, group in groups:
            index = region_index[:, j]
            product = build_scoring_function(gather_rows(bank.regions, index))
            for indices in group.split(max(1, CHUNK_ELEMENTS // max(1, index.numel()))):
                region, count, _ = self._score_regions(
                    *select_pair_features(relation, selector, indices), product, index
                )
                regions.append(region)
                counts.append(count.expand_as(region))
        return self._mix_scores(entity, torch.cat(regions)[order], torch.cat(counts)[order])

    def _score_traceable(
        self, relation: Tensor, selector: Tensor, bank: EncodedBank, super_pairs: Tensor
    ) -> Tensor:
        """The same for tracing, where no loop may depend on the data."""
        index = self._get_region_index(bank).expand(-1, bank.entity.shape[1], -1)
        index = index.transpose(0, 1)[super_pairs]
        entity = (bank.entity.transpose(0, 1)[super_pairs] @ relation[:, :, None])[:, :, 0]
        # Padding reads one row more, which a bank with no descriptions needs too.
        regions = F.pad(bank.regions.float(), (0, 0, 1, 0))

        def product(vectors: Tensor) -> Tensor:
            return (vectors @ regions.T).gather(1, index.flatten(1) + 1).view_as(index)

        region, region_count, _ = self._score_regions(relation, selector, product, index)
        return self._mix_scores(entity, region, region_count)

    def _score_regions(
        self, relation: Tensor, selector: Tensor, product: Callable[[Tensor], Tensor], index: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores = product(relation)
        needs_selector = selector is not relation and (self.k or index.shape[-1]) < index.shape[-1]
        selection_scores = product(selector) if needs_selector else scores
        return self._average_selected(scores, selection_scores, index)

    def _average_selected(
        self, scores: Tensor, selection_scores: Tensor, index: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 3 and 5, from the cosines [n, ..., L] of R and of U with the rows ``index``.

        Returns:
            The region scores [n, ...], the number of descriptions in each, and the selected
            rows [n, ..., k], with -1 for padding.
        """
        region_ids, padding = index.expand(scores.shape), index < 0
        k = min(self.k or index.shape[-1], index.shape[-1])
        if k < index.shape[-1]:
            order = selection_scores.detach().masked_fill(padding, -torch.inf).topk(k).indices
            scores, region_ids = scores.gather(-1, order), region_ids.gather(-1, order)
        count = (~padding).sum(-1).clamp(max=k)
        return scores.masked_fill(region_ids < 0, 0).sum(-1) / count.clamp(min=1), count, region_ids

    def _get_region_index(self, bank: EncodedBank) -> Tensor:
        """The bank's descriptions, or none where they have no weight."""
        index = bank.region_index
        return index if self.alpha else index.new_full((len(bank.entity), 1, 1), -1)

    def _allocate_matches(
        self, relation: Tensor, bank: EncodedBank, predicate_count: int
    ) -> BestMatches:
        max_length = self._get_region_index(bank).shape[-1]
        shape = (len(relation), predicate_count)
        super_pairs = relation.new_empty(shape, dtype=torch.long)
        regions = super_pairs.new_empty(*shape, min(self.k or max_length, max_length))
        return BestMatches(relation.new_empty(shape), super_pairs, regions)

    def _mix_scores(self, entity: Tensor, region: Tensor, region_count: Tensor) -> Tensor:
        """Eq. 6."""
        return entity + self.alpha * (region_count > 0) * (region - entity)


def _select_best(mixed: Tensor, region_ids: Tensor) -> BestMatches:
    """Eq. 7 over the last axis of ``mixed`` [n, m, t]; ``region_ids`` is [n, m, t or 1, k]."""
    scores, indices = mixed.max(dim=2)
    region_ids = region_ids.expand(*mixed.shape, -1).take_along_dim(indices[..., None, None], dim=2)
    return BestMatches(scores, indices, region_ids[:, :, 0])
