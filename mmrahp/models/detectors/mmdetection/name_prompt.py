"""The text prompt that lists the class names for GLIP and Grounding DINO."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

SEPARATOR = '. '


@dataclass
class NamePrompt:
    """Names joined into one text.

    Attributes:
        tokens: [vocabulary size, T], 1 at each name's tokens; all 0 for an omitted name.
    """

    text: str
    tokens: Tensor

    @classmethod
    def build(
        cls, language_model: Any, tokenizer: Any, names: Sequence[str], ids: Sequence[int]
    ) -> NamePrompt:
        """The prompt that lists the ``ids`` among ``names``, for mmdet's ``BertModel``.

        Args:
            tokenizer: A copy of the model's. Each call changes a tokenizer's truncation setting,
                so sharing one with a concurrent forward pass would hide an overlong prompt.
        """
        text, spans = '', []
        for index in ids:
            # Grounding DINO would end the phrase at either character.
            name = re.sub(r'[.?]', ' ', normalize_name(names[index]))
            spans.append((len(text), len(text) + len(name)))
            text += name + SEPARATOR
        # Grounding DINO ends each phrase with the separator; GLIP only puts it between them.
        if not language_model.use_sub_sentence_represent:
            text = text.removesuffix(SEPARATOR)
        encoded = tokenizer(text, return_offsets_mapping=True, verbose=False)
        starts, ends = torch.tensor(encoded['offset_mapping']).T
        if len(starts) > language_model.max_tokens:
            raise InputError(
                f'{len(ids)} names make {len(starts)} tokens, and this detector reads at most '
                f'{language_model.max_tokens}: give fewer or shorter names'
            )
        tokens = torch.zeros(len(names), len(starts))
        for index, (start, end) in zip(ids, spans):
            tokens[index] = (starts >= start) & (ends <= end) & (ends > starts)
        # WordPiece maps such a word to one [UNK] token, so different names would score alike.
        is_unknown = torch.tensor(encoded['input_ids']) == tokenizer.unk_token_id
        if unreadable_ids := tokens[:, is_unknown].any(dim=1).nonzero()[:, 0].tolist():
            raise InputError(
                f"BERT's tokenizer cannot read the name {names[unreadable_ids[0]]!r:.80}: it has "
                'an unknown character, or a word of more than 100 characters'
            )
        device = next(language_model.parameters()).device
        return cls(text, tokens.to(device))

    def compute_scores(self, token_logits: Tensor) -> Tensor:
        """[..., T] -> [..., vocabulary size]: the mean sigmoid over each name's tokens."""
        weights = self.tokens / self.tokens.sum(dim=1, keepdim=True).clamp(min=1)
        with torch.autocast(token_logits.device.type, enabled=False):
            return token_logits.float().sigmoid() @ weights.T
