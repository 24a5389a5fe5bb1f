"""The original classifiers of PE-NET and OvSGTR."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MLP, sigmoid_focal_loss

from mmrahp.models.classifiers.base import PairBatch, PredicateClassifier, PredicateOutput
from mmrahp.models.classifiers.linear import LinearClassifier
from mmrahp.models.relation_heads.pe_net import WORD_DIM, compute_word_vectors
from mmrahp.registry import CLASSIFIERS
from mmrahp.structures.vocabulary import Vocabulary, normalize_name


@CLASSIFIERS.register_module()
class PrototypeClassifier(LinearClassifier):
    """PE-NET's: cosines with prototypes made from the predicates' word vectors."""

    #: The last step of PE-NET's head, which the prototypes share. The host sets it.
    project: Callable[[Tensor], Tensor]

    def __init__(
        self, in_channels: int, vocabulary: Vocabulary, encoder: dict | None = None
    ) -> None:
        super().__init__(in_channels, vocabulary)
        del self.linear
        self.encoder_cfg = encoder
        self.words = nn.Embedding(self.base_count + 1, WORD_DIM)
        self.embed = MLP(WORD_DIM, [in_channels // 4, in_channels // 2])
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def init_weights(self) -> None:
        names = map(normalize_name, self.vocabulary.base_predicates)
        self.words.weight.data.copy_(compute_word_vectors([*names, 'background'], self.encoder_cfg))

    def compute_prototypes(self) -> Tensor:
        """[base predicates + 1, in_channels], the background last."""
        return self.project(self.embed(self.words.weight)).float()

    def compute_base_logits(self, pairs: PairBatch) -> Tensor:
        prototypes = F.normalize(self.compute_prototypes(), dim=1)
        with torch.autocast(prototypes.device.type, enabled=False):
            return F.normalize(pairs.features.float(), dim=1) @ prototypes.T * self.log_scale.exp()

    def loss(
        self,
        pairs: PairBatch,
        output: PredicateOutput,
        targets: Tensor,
        normaliser: float | None = None,
    ) -> dict[str, Tensor]:
        """Adds the three terms that keep pairs near their prototypes, and prototypes apart."""
        prototypes = self.compute_prototypes()
        normalized = F.normalize(prototypes, dim=1)
        is_target = targets[:, None] == targets.new_tensor([*self.columns, -1])
        distances = torch.cdist(pairs.features.float(), prototypes) ** 2
        negatives = distances.masked_fill(is_target, torch.inf).topk(
            min(10, len(normalized) - 1), largest=False
        )
        margins = (distances[is_target] - negatives.values.mean(dim=1) + 1).relu()
        # Each prototype's nearest neighbor is itself, so take the second.
        nearest = torch.cdist(prototypes, prototypes.detach()).topk(2, largest=False).values[:, 1]
        return {
            **super().loss(pairs, output, targets, normaliser),
            'loss_pair_margin': margins.sum() / max(len(margins), 1),
            'loss_prototype_cosine': (normalized @ normalized.detach().T).norm(dim=1).sum()
            / len(normalized) ** 2,
            'loss_prototype_margin': (7 - nearest**2).relu().mean(),
        }


@dataclass
class TokenOutput(PredicateOutput):
    """Its logits are [n, T], one for each token of the ``prompt``."""

    prompt: Any = None


@CLASSIFIERS.register_module()
class TokenClassifier(PredicateClassifier):
    """OvSGTR's open-vocabulary classifier: dot products with the predicate prompt's tokens."""

    open_vocabulary = True

    def __init__(self, in_channels: int, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)

    def compile_vocabulary(self, vocabulary: Vocabulary) -> None:
        """The detector compiles the predicate prompt."""

    def forward(self, pairs: PairBatch) -> PredicateOutput:
        prompt = getattr(self.get_vocabulary(pairs).queries, 'predicates', None)
        if prompt is None:
            raise ValueError('TokenClassifier needs OvSGTR with predicate_prompt=True')
        logits = torch.einsum('nd,btd->nbt', pairs.features, pairs.context.predicate_tokens)
        pair_indices = torch.arange(len(logits), device=logits.device)
        return TokenOutput(logits[pair_indices, pairs.image_ids].float(), prompt=prompt)

    def probabilities(self, output: Any) -> Tensor:
        return output.prompt.compute_scores(output.logits)

    def loss(
        self, pairs: PairBatch, output: Any, targets: Tensor, normaliser: float | None = None
    ) -> dict[str, Tensor]:
        token_targets = output.prompt.tokens[targets] * (targets >= 0)[:, None]
        losses = sigmoid_focal_loss(output.logits, token_targets, alpha=-1).sum(dim=1)
        total = (losses / token_targets.sum(dim=1).clamp(min=1)).sum()
        return {'loss_predicate': total / (normaliser or max(len(targets), 1))}
