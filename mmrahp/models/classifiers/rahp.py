"""RAHP's predicate classifier (the paper's Section 4.4)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mmrahp.models.classifiers.base import PairBatch, PredicateOutput
from mmrahp.models.classifiers.priors import match_predicates
from mmrahp.models.classifiers.prompt import FIXED_TEMPLATE, PromptClassifier
from mmrahp.models.classifiers.scoring import HierarchicalScorer
from mmrahp.prompts.bank import PromptBank
from mmrahp.prompts.encoding import (
    EncodedBank,
    encode_bank,
    encode_entity_prompts,
    get_super_entity_indices,
)
from mmrahp.registry import CLASSIFIERS, MODELS, PROMPT_BANKS
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError


@dataclass(frozen=True)
class HierarchicalPrompts:
    """A vocabulary as :class:`RAHPClassifier` scores it.

    Attributes:
        bank: The prompts in the space of R.
        super_pairs: [2, objects], a subject's and an object's term of the super pair's index j.
            It is None where the maximum over all super pairs is taken.
        priors: What each prior has compiled.
        trained: With ``keep_trained_prompts``, the prompts of training, and each predicate's
            index among them, which is -1 for a novel one.
    """

    bank: EncodedBank
    super_pairs: Tensor | None
    priors: Sequence[Any]
    trained: tuple[HierarchicalPrompts, Tensor] | None = None

    def get_super_pairs(self, labels: Tensor | None) -> Tensor | None:
        """Labels [n, 2] -> each pair's j [n]."""
        if self.super_pairs is None:
            return None
        if labels is None:
            raise ValueError("super_pair='labels' needs pairs.labels")
        return self.super_pairs[0][labels[:, 0]] + self.super_pairs[1][labels[:, 1]]


@CLASSIFIERS.register_module()
class RAHPClassifier(PromptClassifier):
    """Scores R against entity-aware and region-aware prompts. The defaults are the paper's.

    It also takes the arguments of :class:`PromptClassifier`.

    Args:
        bank: A prompt bank's config; the embedded bank by default.
        k: How many region prompts are selected for each triplet.
        alpha: The weight of the region score.
        entity_prompts: If false, the fixed prompt replaces the entity-aware ones.
        region_prompts: If false, the score is the entity score alone.
        dynamic_selection: If false, all of a triplet's region prompts count.
        select_with: What selects: the encoder's feature U of the ``'union'`` box, or the
            ``'relation'`` feature R.
        super_pair: Take the ``'max'`` over all super pairs, or fix it from the ``'labels'``.
        exact: Take that maximum over every super pair at test time too, as training does.
            Otherwise a large bank is searched through a shortlist, several times faster.
        adapter: The config of a ``PromptAdapter``, which maps prompts to the space of R.
        priors: Configs by name of ``PredicatePrior``s, which are added to the logits.
        keep_trained_prompts: Also score a trained predicate, in any inflection, with the prompts
            that it was trained with. It takes the larger logit or, with another bank, their mean.
    """

    def __init__(
        self,
        in_channels: int,
        bank: dict | None = None,
        k: int = 3,
        alpha: float = 0.25,
        entity_prompts: bool = True,
        region_prompts: bool = True,
        dynamic_selection: bool = True,
        select_with: Literal['union', 'relation'] = 'union',
        super_pair: Literal['max', 'labels'] = 'max',
        exact: bool = False,
        adapter: dict | None = None,
        priors: Mapping[str, dict] | None = None,
        keep_trained_prompts: bool = False,
        **base: Any,
    ) -> None:
        super().__init__(in_channels, **base)
        if k < 1 or not 0 <= alpha <= 1:
            raise InputError(f'k must be at least 1 and alpha within 0..1, not {k} and {alpha}')
        if select_with not in ('union', 'relation') or super_pair not in ('max', 'labels'):
            raise InputError(
                "select_with is 'union' or 'relation', and super_pair is 'max' or 'labels', "
                f'not {select_with!r} and {super_pair!r}'
            )
        self.scorer = HierarchicalScorer(k if dynamic_selection else None, alpha * region_prompts)
        self.exact = exact
        self.entity_prompts = entity_prompts
        self.selects_with_union = select_with == 'union' and region_prompts and dynamic_selection
        self.fixed_super_pair = super_pair == 'labels'
        self.bank = self.trained_bank = PROMPT_BANKS.build(bank or dict(type='EmbeddedPromptBank'))
        vocabulary = self.vocabulary
        self.base_predicates = vocabulary.base_predicates
        if adapter is None or self.selects_with_union or self.distillation:
            self.validate_relation_dim()

        def build_component(cfg: dict) -> Any:
            dims = dict(embed_dim=self.encoder.embed_dim, relation_dim=self.relation_dim)
            return MODELS.build_with(cfg, in_channels=in_channels, vocabulary=vocabulary, **dims)

        self.adapter: Any = adapter and build_component(adapter)
        self.priors: Any = nn.ModuleDict({k: build_component(v) for k, v in (priors or {}).items()})
        self.keep_trained_prompts = keep_trained_prompts
        if priors and self.predicate_loss.background:
            raise InputError('priors need a sigmoid loss, such as FocalLoss')

    def init_weights(self) -> None:
        if self.adapter:
            self.fit_adapter()

    def fit_adapter(self) -> None:
        encoded = self._encode_raw(self.bank, self.base_predicates)
        self.adapter.fit(encoded, self._encode_references(self.bank))
        self.clear_memo()

    def compile_vocabulary(self, vocabulary: Vocabulary) -> HierarchicalPrompts:
        predicates, objects = self.get_predicates(vocabulary), vocabulary.objects
        prompts = self._compile_bank(self.bank, predicates, objects)
        is_as_trained = self.bank is self.trained_bank and predicates == self.base_predicates
        if is_as_trained or not self.keep_trained_prompts:
            return prompts
        trained = self._compile_bank(self.trained_bank, self.base_predicates, objects)
        indices = match_predicates(predicates, self.base_predicates)
        return replace(prompts, trained=(trained, torch.tensor(indices).to(self.encoder.device)))

    def _compile_bank(
        self, bank: PromptBank, predicates: tuple[str, ...], objects: Sequence[str]
    ) -> HierarchicalPrompts:
        encoded = scored = self.memoize((bank, predicates), lambda: self._encode(bank, predicates))
        if self.adapter and (self.training or torch.is_grad_enabled()):
            scored = self.adapter(encoded)
        elif self.adapter:
            scored = self.memoize((bank, predicates, 'adapted'), lambda: self.adapter(encoded))
        super_pairs = None
        if self.fixed_super_pair:
            assign = partial(get_super_entity_indices, bank, objects, self.encoder)
            indices = (
                self.memoize((bank, objects, 'objects'), assign) if self.training else assign()
            )
            rows = [[index * len(bank.super_entities) for index in indices], indices]
            super_pairs = torch.tensor(rows, dtype=torch.long, device=self.encoder.device)
        priors = [prior.compile_predicates(predicates) for prior in self.priors.values()]
        return HierarchicalPrompts(scored, super_pairs, priors)

    def _encode(self, bank: PromptBank, predicates: Sequence[str]) -> EncodedBank:
        with torch.autocast(self.encoder.device.type, enabled=False):
            encoded = self._encode_raw(bank, predicates)
            if self.adapter:
                encoded = self.adapter.center_prompts(encoded, self._encode_references(bank))
        return encoded.to(self.encoder.device)

    def _encode_raw(self, bank: PromptBank, predicates: Sequence[str]) -> EncodedBank:
        encoded = encode_bank(bank, predicates, self.encoder)
        if self.entity_prompts:
            return encoded
        return replace(encoded, entity=self._encode_fixed(predicates).expand_as(encoded.entity))

    def _encode_references(self, bank: PromptBank) -> Tensor:
        """The reference predicates' prompts [r, J or 1, d], which need no descriptions."""
        predicates = self.adapter.reference_predicates
        if self.entity_prompts:
            return encode_entity_prompts(bank, predicates, self.encoder)
        return self._encode_fixed(predicates)

    def _encode_fixed(self, predicates: Sequence[str]) -> Tensor:
        return self.encoder.encode_text(list(map(FIXED_TEMPLATE.format, predicates)))[:, None]

    def get_selector(self, relation: Tensor, pairs: PairBatch) -> Tensor:
        """The feature [n, d] that selects region prompts."""
        return self.get_union_features(pairs) if self.selects_with_union else relation

    def compute_similarities(
        self, relation: Tensor, prompts: HierarchicalPrompts, pairs: PairBatch
    ) -> Tensor:
        selector = self.get_selector(relation, pairs)
        scorer = replace(self.scorer, exact=self.exact or self.training)
        return scorer(relation, selector, prompts.bank, prompts.get_super_pairs(pairs.labels))

    def compute_logits(
        self, relation: Tensor, prompts: HierarchicalPrompts, pairs: PairBatch
    ) -> Tensor:
        logits = super().compute_logits(relation, prompts, pairs)
        for prior, compiled in zip(self.priors.values(), prompts.priors):
            logits = logits + prior(pairs, compiled)
        if prompts.trained is None:
            return logits
        trained_prompts, indices = prompts.trained
        trained = self.compute_logits(relation, trained_prompts, pairs)[:, indices]
        is_trained_bank = self.bank is self.trained_bank
        merged = logits.maximum(trained) if is_trained_bank else (logits + trained) / 2
        return torch.where(indices < 0, logits, merged)

    def loss(
        self,
        pairs: PairBatch,
        output: PredicateOutput,
        targets: Tensor,
        normaliser: float | None = None,
    ) -> dict[str, Tensor]:
        for prior in self.priors.values() if self.training else ():
            prior.update(self.to_dense_targets(targets))
        return super().loss(pairs, output, targets, normaliser)

    @torch.no_grad()
    def explain(
        self, relation: Tensor, pairs: PairBatch, predicate_id: int
    ) -> list[tuple[str, float]]:
        """The descriptions selected for one pair and predicate, with their cosines, best first.

        Args:
            relation: The ``relation`` [1, d] of this classifier's output for ``pairs``.
        """
        if not self.scorer.alpha:
            return []
        prompts = self.get_vocabulary(pairs).prompts
        bank, super_pairs = prompts.bank, prompts.get_super_pairs(pairs.labels)
        entity, index = bank.entity[[predicate_id]], bank.region_index[[predicate_id]]
        if super_pairs is not None:
            j = int(super_pairs[0])
            entity, index = entity[:, [j]], index[:, [min(j, index.shape[1] - 1)]]
        selector = self.get_selector(relation, pairs)
        bank = replace(bank, entity=entity, region_index=index)
        selected = self.scorer.search(relation, selector, bank).regions.flatten()
        selected = selected[selected >= 0]
        scores = torch.cosine_similarity(bank.regions[selected].float(), relation)
        texts = [bank.region_texts[index] for index in selected.tolist()]
        return sorted(zip(texts, scores.tolist()), key=lambda item: -item[1])


@CLASSIFIERS.register_module()
class TransferClassifier(RAHPClassifier):
    """A preset of :class:`RAHPClassifier`: an adapter, three priors and the trained prompts.

    Args:
        rarity_bonus: The ``bonus`` of its ``RarityPrior``.
        transfer: Has no effect. Configs and checkpoints of release 0.1.0 may set it.
    """

    def __init__(self, rarity_bonus: float = 0.0, transfer: bool = False, **rahp: Any) -> None:
        super().__init__(
            adapter=dict(type='PromptAdapter'),
            priors=dict(
                relatedness=dict(type='RelatednessPrior'),
                rarity=dict(type='RarityPrior', bonus=rarity_bonus),
                novelty=dict(type='NoveltyPrior'),
            ),
            keep_trained_prompts=True,
            **rahp,
        )
