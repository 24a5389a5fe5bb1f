"""HPT's text encoder: three levels of prompts, and relationship-guided attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmrahp.registry import MODELS
from mmrahp.utils.errors import InputError

from ..backbone.clip import Backbone
from ..backbone.text import Sequences
from ..language.knowledge import ClassSet
from ..language.sequences import SequenceFormat
from .base import create_prompts

LOW_LEVEL_COMPONENTS = ('entities', 'attributes', 'relations')

# A protocol tokenizes the same classes for validation, and again for each seed.
_build_sequences = lru_cache(maxsize=4)(SequenceFormat.build)


@MODELS.register_module()
class HierarchicalTextEncoder(nn.Module):
    """Encodes each class from its name, its descriptions and their graphs.

    Args:
        backbone: The frozen CLIP.
        num_global: N_g, the number of learned prompts that all classes share.
        num_descriptions: N_h, the number of descriptions and graphs per class.
        high_level: Whether each description's frozen state becomes a prompt.
        low_level: The graph components to use: ``'entities'``, ``'attributes'``, ``'relations'``.
        as_paper: Follows the paper where the reference implementation differs from it.

    Attributes:
        frozen_features: [C, d], the mean of frozen CLIP's features of each class's descriptions.
        num_graphs: The number of sequences per class.
    """

    def __init__(
        self,
        backbone: Backbone,
        num_global: int = 2,
        num_descriptions: int = 5,
        high_level: bool = True,
        low_level: Sequence[str] = LOW_LEVEL_COMPONENTS,
        as_paper: bool = False,
    ) -> None:
        super().__init__()
        if not set(low_level) <= set(LOW_LEVEL_COMPONENTS):
            raise InputError(f'low_level is {low_level!r}, not a list from {LOW_LEVEL_COMPONENTS}')
        if min(num_global, num_descriptions) < 1:
            raise InputError(f'{num_global=} and {num_descriptions=} must both be at least 1')
        self.backbone, self.num_descriptions, self.as_paper = backbone, num_descriptions, as_paper
        num_prompts = num_global + num_descriptions * high_level
        self.format = SequenceFormat(
            num_prompts, 'entities' in low_level, 'attributes' in low_level, as_paper
        )

        width, depth = backbone.text.width, backbone.text.transformer.depth
        # The reference implementation learns the first block's high-level prompts directly.
        self.text_input = create_prompts(num_global if as_paper else num_prompts, width)
        self.text_global = create_prompts(depth - 1, num_global, width)
        self.generator = nn.Linear(width, width) if high_level else None
        self.uses_relations = 'relations' in low_level
        if self.uses_relations:
            self.lambda_e2e = nn.Parameter(torch.zeros(depth))
            self.lambda_e2a = nn.Parameter(torch.zeros(depth))

    def tokenize(self, classes: ClassSet) -> Sequences:
        """Each class's sequences, one class after another."""
        descriptions = classes.get_descriptions(self.num_descriptions)
        # Without language data or low-level prompts, all sequences of a class are identical.
        has_phrases = self.format.entities or self.format.attributes
        count = self.num_descriptions if has_phrases and classes.language is not None else 1
        names = tuple(name for name in classes.names for _ in range(count))
        graphs = tuple(graph for graphs in descriptions for graph in graphs[:count])
        return _build_sequences(self.format, self.backbone.clip.tokenizer, names, graphs)

    def set_classes(self, classes: ClassSet) -> None:
        descriptions = classes.get_descriptions(self.num_descriptions)
        texts = [description.text for description in chain.from_iterable(descriptions)]
        # Without language data the texts are templates, and truncation would cut a class name.
        states = self.backbone.encode_hidden_states(texts, truncate=classes.language is not None)
        states = states.unflatten(0, (-1, self.num_descriptions))
        self.sequences = self.tokenize(classes).to(self.backbone.device)
        self.num_graphs = len(self.sequences) // len(classes.names)
        features = self.backbone.text.project(states[:, :, -1])
        self.frozen_features = F.normalize(features.mean(dim=1), dim=-1)
        states = states.permute(2, 0, 1, 3)
        # [blocks, C, N_h, D]. The reference implementation uses the previous block's unit output.
        self.description_states = states if self.as_paper else F.normalize(states[:-1], dim=-1)

    def forward(self) -> Tensor:
        """Unit features [C, d]: of one random graph per class in training, else the mean of all."""
        count, device = len(self.frozen_features), self.backbone.device
        if self.training:
            return self.encode(self.sample_graph_indices())
        graph_indices = torch.arange(self.num_graphs, device=device)[:, None].expand(-1, count)
        features = torch.stack([self.encode(indices) for indices in graph_indices])
        return F.normalize(features.mean(dim=0), dim=-1)

    def sample_graph_indices(self) -> Tensor:
        """A random graph of each class, [C]."""
        indices = torch.randint(self.num_graphs, (len(self.frozen_features),))
        return indices.to(self.backbone.device, non_blocking=True)

    def encode(self, graph_indices: Tensor) -> Tensor:
        """Unit features [C, d], class c from its graph ``graph_indices[c]``."""
        offsets = torch.arange(len(graph_indices), device=graph_indices.device) * self.num_graphs
        tower = self.backbone.fast_text if self.training else self.backbone.text
        sequences = self.sequences[offsets + graph_indices]
        return tower(sequences, self._build_prompts(), self._get_attention_bias_scales())

    @torch.no_grad()
    def compute_phrase_attention(self, classes: ClassSet) -> list[dict[str, float]]:
        """For each class, the end token's attention to each entity and attribute in the last block.

        A phrase scores the sum over its tokens, averaged over the graphs that list it. The phrases
        are input even to a model that was trained without them, as in the paper's Figure 4.
        """
        self.set_classes(classes)
        tokenizer, prompts = self.backbone.clip.tokenizer, self._build_prompts()
        full_format = replace(self.format, entities=True, attributes=True)
        scores, bias_scales = [], self._get_attention_bias_scales()
        for index, graphs in enumerate(classes.get_descriptions(self.num_descriptions)):
            name = classes.names[index]
            sequences = full_format.build(tokenizer, [name] * len(graphs), graphs)
            attention = self.backbone.text.last_attention(
                sequences.to(self.backbone.device), prompts[:, index, None], bias_scales
            )
            by_phrase: dict[str, list[float]] = {}
            for graph, ids, weights in zip(graphs, sequences.tokens.tolist(), attention):
                spans = full_format.find_listed_spans(tokenizer, name, graph, ids)
                for phrase, span in spans.items():
                    by_phrase.setdefault(phrase, []).append(float(weights[span].sum()))
            scores.append({phrase: fmean(values) for phrase, values in by_phrase.items()})
        return scores

    def _build_prompts(self) -> Tensor:
        """[depth, C, P, D]: before each block, the global prompts and then the high-level ones."""
        count = len(self.frozen_features)
        first = self.text_input.expand(1, count, -1, -1)
        deep = self.text_global[:, None].expand(-1, count, -1, -1)
        if self.generator is None:
            return torch.cat([first, deep])
        high_level = self.description_states + self.generator(self.description_states)
        if self.as_paper:
            return torch.cat([torch.cat([first, deep]), high_level], dim=2)
        return torch.cat([first, torch.cat([deep, high_level], dim=2)])

    def _get_attention_bias_scales(self) -> Tensor | None:
        """[depth, 2]. The paper divides the bias by sqrt(d), as it does the scores."""
        if not self.uses_relations:
            return None
        scale = self.backbone.text.transformer.blocks[0].score_scale if self.as_paper else 1
        return scale * torch.stack([self.lambda_e2e, self.lambda_e2a], dim=1)
