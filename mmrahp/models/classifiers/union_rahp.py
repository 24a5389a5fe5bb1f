"""RAHP's classifier in a joint space of the learned feature R and the encoder's feature U."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmrahp.models.classifiers.base import PairBatch, PredicateOutput
from mmrahp.models.classifiers.prompt_adapter import list_reference_predicates
from mmrahp.models.classifiers.rahp import HierarchicalPrompts, RAHPClassifier
from mmrahp.models.whitening import Whitening
from mmrahp.prompts.encoding import EncodedBank, get_super_entity_indices
from mmrahp.prompts.neighbors import encode_names
from mmrahp.registry import CLASSIFIERS, MODELS
from mmrahp.structures.vocabulary import Vocabulary, normalize_name

REFERENCE_PAIR_COUNT = 320
REFERENCE_TEMPERATURE = 2.0


@MODELS.register_module()
class JointPromptAdapter(nn.Module):
    """Maps a prompt to a learned unit vector for R, joined with its centered embedding for U.

    Args:
        input_dim: The width to which embeddings are whitened before the learned layers.
        noise: The standard deviation of the noise that training adds to them.
    """

    centers: Tensor
    trained_keys: Tensor

    def __init__(
        self,
        embed_dim: int,
        relation_dim: int,
        vocabulary: Vocabulary,
        input_dim: int = 192,
        noise: float = 0.3,
    ) -> None:
        super().__init__()
        self.noise = noise
        self.reference_predicates = list_reference_predicates(vocabulary)
        self.whitenings = nn.ModuleList(Whitening(embed_dim, input_dim) for _ in range(2))
        self.layers = nn.ModuleList(
            nn.Linear(input_dim, relation_dim, bias=False) for _ in range(2)
        )
        self.register_buffer('centers', torch.zeros(2, embed_dim))
        shape = len(vocabulary.base_predicates), input_dim
        self.register_buffer('trained_keys', torch.zeros(shape, dtype=torch.float16))

    def fit(self, bank: EncodedBank, references: Tensor) -> None:
        """Fit to the trained predicates' prompts."""
        self.centers[0] = (bank.entity - references.mean(dim=0)).mean(dim=(0, 1))
        self.centers[1] = bank.regions.float().sum(dim=0) / max(len(bank.regions), 1)
        centered = self.center_prompts(bank, references)
        for whitening, samples in zip(
            self.whitenings, (centered.entity.flatten(0, 1), centered.regions)
        ):
            if len(samples):
                whitening.fit(samples)  # type: ignore[operator]
        self.trained_keys.copy_(self.compute_keys(centered.entity))

    def compute_keys(self, entity: Tensor) -> Tensor:
        """Centered entity prompts [P, J, d] -> unit vectors [P, input_dim] to compare them by."""
        return F.normalize(self.whitenings[0](entity.mean(dim=1).to(self.centers)), dim=1)

    def center_prompts(self, bank: EncodedBank, references: Tensor) -> EncodedBank:
        """``references`` [r, J or 1, d] are the entity prompts of ``reference_predicates``."""
        entity_center, region_center = self.centers.cpu()
        entity = F.normalize(bank.entity - references.mean(dim=0) - entity_center, dim=-1)
        return replace(
            bank, entity=entity, regions=F.normalize(bank.regions - region_center, dim=-1)
        )

    def forward(self, bank: EncodedBank) -> EncodedBank:
        if 'whitened' not in bank.cache:
            bank.cache['whitened'] = [
                f(x) for f, x in zip(self.whitenings, (bank.entity, bank.regions))
            ]
        entity, regions = bank.cache['whitened']
        if self.training:
            # A predicate's prompts share their noise, or averaging over them would remove it.
            noise = self.noise * torch.randn(2, len(entity), entity.shape[2], device=entity.device)
            index = bank.region_index.flatten(1)
            predicate_ids = index.new_zeros(len(regions) + 1)
            predicate_ids[index] = torch.arange(len(index), device=index.device)[:, None].expand_as(
                index
            )
            entity, regions = entity + noise[0, :, None], regions + noise[1, predicate_ids[:-1]]
        entity, regions = (
            F.normalize(f(x), dim=-1) for f, x in zip(self.layers, (entity, regions))
        )
        entity, regions = torch.cat([entity, bank.entity], 2), torch.cat([regions, bank.regions], 1)
        return replace(bank, entity=entity, regions=regions)


@dataclass(frozen=True, kw_only=True)
class UnionPrompts(HierarchicalPrompts):
    """The prompts at test time, with the zero-shot term of P predicates.

    Attributes:
        gains: The factor [P] of each predicate's hierarchical score.
        zero_shot: The centered entity prompts [P, J, d], each scaled by its zero-shot weight.
        names: The objects' centered unit name embeddings [objects, d].
    """

    gains: Tensor
    zero_shot: EncodedBank
    names: Tensor


@CLASSIFIERS.register_module()
class UnionRAHPClassifier(RAHPClassifier):
    """Scores R and U together: a prompt's score is R . A(prompt) + ``union_weight`` U . prompt.

    U also selects the region prompts (Eq. 3). R is not normalized; its length is the temperature.
    A novel predicate relies less on the learned map A and more on the encoder: its score is scaled
    by ``novel_gain``, and a zero-shot term compares its entity prompt with U and the object's name.

    Args:
        sources: The argument of :class:`SourcePrior`.
        zero_shot_weights: The weights of U and of the name in the zero-shot term.
        text_only_ratio: The fraction of that term for a predicate that only captions trained.
        novel_intercept: A novel predicate's intercept, after its scores on the stored reference
            pairs are normalized.
        neighbor_weight: The weight in that intercept of its nearest trained predicates' frequency.
    """

    reference_relations: Tensor
    reference_labels: Tensor
    name_center: Tensor

    def __init__(
        self,
        sources: Mapping[str, dict],
        relation_dim: int = 128,
        union_weight: float = 10.0,
        zero_shot_weights: tuple[float, float] = (10.0, 10.0),
        text_only_ratio: float = 0.5,
        novel_gain: float = 0.7,
        novel_intercept: float = -4.0,
        neighbor_weight: float = 0.35,
        adapter: dict | None = None,
        **rahp: Any,
    ) -> None:
        super().__init__(
            projection=(relation_dim,),
            temperature=1.0,
            select_with='relation',
            super_pair='labels',
            adapter=dict(type='JointPromptAdapter') | (adapter or {}),
            priors=dict(
                relatedness=dict(type='RelatednessPrior', bias=0.0),
                source=dict(type='SourcePrior', sources=sources),
            ),
            **rahp,
        )
        self.bias = None  # The priors replace it.
        self.union_weight, self.zero_shot_weights = union_weight, zero_shot_weights
        self.text_only_ratio, self.neighbor_weight = text_only_ratio, neighbor_weight
        self.novel_gain, self.novel_intercept = novel_gain, novel_intercept
        shape = REFERENCE_PAIR_COUNT, relation_dim + self.encoder.embed_dim
        self.register_buffer('reference_relations', torch.zeros(shape, dtype=torch.float16))
        self.register_buffer('reference_labels', torch.zeros(shape[0], 2, dtype=torch.long))
        self.register_buffer('name_center', torch.zeros(self.encoder.embed_dim))

    def init_weights(self) -> None:
        """The generator fits the adapter, unless a checkpoint has set it."""

    def project(self, pairs: PairBatch) -> Tensor:
        """[n, relation_dim + d]. ``pairs.union`` is centered, and zero without pixels."""
        union = self.union_weight * self.get_union_features(pairs)
        return torch.cat([self.projection(pairs.features).float(), union], dim=1)

    def get_selector(self, relation: Tensor, pairs: PairBatch) -> Tensor:
        return F.pad(relation[:, self.relation_dim :], (self.relation_dim, 0))

    def compile_vocabulary(self, vocabulary: Vocabulary) -> HierarchicalPrompts:
        prompts = super().compile_vocabulary(vocabulary)
        if self.training:
            return prompts
        key = self.bank, vocabulary.predicates, 'zero-shot'
        compiled = self.memoize(key, lambda: self._compile_zero_shot(prompts, vocabulary))
        names = F.normalize(self._encode_names(vocabulary.objects) - self.name_center, dim=1)
        return replace(compiled, super_pairs=prompts.super_pairs, names=names)

    def _compile_zero_shot(
        self, prompts: HierarchicalPrompts, vocabulary: Vocabulary
    ) -> UnionPrompts:
        """Its ``names`` are a single zero vector, with which the reference pairs are scored."""
        bank, intercepts = prompts.bank, prompts.priors[1]
        is_novel = intercepts.isnan()
        is_text_only = self.priors['source'].find_text_only_predicates(vocabulary.predicates)
        weights = torch.where(is_novel, 1, self.text_only_ratio * is_text_only)
        entity = weights[:, None, None] * bank.entity[..., self.relation_dim :]
        compiled = UnionPrompts(
            **vars(prompts),
            gains=torch.where(is_novel, self.novel_gain, 1),
            zero_shot=replace(bank, entity=entity, regions=bank.regions[:0, self.relation_dim :]),
            names=torch.zeros_like(self.name_center)[None],
        )
        names = self.trained_bank.super_entities
        indices = get_super_entity_indices(self.bank, names, self.encoder)
        subjects, objects = self.reference_labels.new_tensor(indices)[self.reference_labels].T
        super_pairs = subjects * len(self.bank.super_entities) + objects
        scores = self._score(
            self.reference_relations.float(), compiled, compiled.names, super_pairs
        )
        # A soft maximum over the pairs: a predicate that fits few of them keeps its high scores.
        scores = scores / REFERENCE_TEMPERATURE
        normalizers = REFERENCE_TEMPERATURE * (scores.logsumexp(dim=0) - math.log(len(scores)))
        keys = self.adapter.compute_keys(bank.entity[..., self.relation_dim :])
        similarities = keys @ self.adapter.trained_keys.float().T
        log_ratios = self.priors['source'].estimate_log_frequency_ratios(similarities)
        novel_intercepts = self.novel_intercept + self.neighbor_weight * log_ratios - normalizers
        intercepts = torch.where(is_novel, novel_intercepts, intercepts)
        return replace(compiled, priors=[None, intercepts])

    def compute_similarities(self, relation: Tensor, prompts: Any, pairs: PairBatch) -> Tensor:
        if not isinstance(prompts, UnionPrompts) or pairs.labels is None:
            return super().compute_similarities(relation, prompts, pairs)
        names = prompts.names[pairs.labels[:, 1]]
        return self._score(relation, prompts, names, prompts.get_super_pairs(pairs.labels))

    def _score(
        self, relation: Tensor, prompts: UnionPrompts, names: Tensor, super_pairs: Tensor | None
    ) -> Tensor:
        """[n, P], from :meth:`project`'s result and the objects' ``names`` [n or 1, d]."""
        selector = self.get_selector(relation, PairBatch(relation))
        scores = self.scorer(relation, selector, prompts.bank, super_pairs)
        union_weight, name_weight = self.zero_shot_weights
        union = relation[:, self.relation_dim :] / self.union_weight
        query = union_weight * union + name_weight * names
        entity_scorer = replace(self.scorer, alpha=0)
        return prompts.gains * scores + entity_scorer(query, query, prompts.zero_shot, super_pairs)

    def _encode_names(self, names: Sequence[str]) -> Tensor:
        embeddings = encode_names(list(map(normalize_name, names)), self.encoder)
        return embeddings.to(self.encoder.device)

    @torch.no_grad()
    def store_reference_pairs(self, pairs: PairBatch, prompts: HierarchicalPrompts) -> None:
        """Store ``REFERENCE_PAIR_COUNT`` related pairs, labeled in the training vocabulary."""
        assert pairs.labels is not None and prompts.super_pairs is not None
        self.reference_relations.copy_(self.project(pairs))
        self.reference_labels.copy_(prompts.super_pairs[1][pairs.labels])
        names = [self.vocabulary.objects[index] for index in pairs.labels[:, 1].tolist()]
        self.name_center.copy_(self._encode_names(names).mean(dim=0))

    def score_source(
        self, pairs: PairBatch, prompts: HierarchicalPrompts, source: str, columns: Tensor
    ) -> PredicateOutput:
        """The training logits of a source's ``columns``, which index the base predicates."""
        bank, scorer = prompts.bank, self.scorer
        if pairs.union is None:
            # Without U there is nothing to select with, and its part of each prompt is unused.
            if 'learned' not in bank.cache:
                entity, regions = (
                    part[..., : self.relation_dim] for part in (bank.entity, bank.regions)
                )
                bank.cache['learned'] = replace(
                    bank, entity=entity.contiguous(), regions=regions.contiguous()
                )
            bank, scorer = bank.cache['learned'], replace(scorer, k=None)
            relation = selector = self.projection(pairs.features).float()
        else:
            relation = self.project(pairs)
            selector = self.get_selector(relation, pairs)
        if len(columns) < len(bank.entity):
            bank = replace(
                bank, entity=bank.entity[columns], region_index=bank.region_index[columns]
            )
        with torch.autocast(relation.device.type, enabled=False):
            scores = scorer(relation, selector, bank, prompts.get_super_pairs(pairs.labels))
        intercepts = self.priors['source'].get_intercepts(source)[columns]
        return PredicateOutput(
            scores + self.priors['relatedness'](pairs, None) + intercepts, relation
        )
