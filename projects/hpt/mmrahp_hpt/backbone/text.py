"""CLIP's text encoder, with or without prompts and a learned attention bias."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmrahp.encoders.block import select_tokens

from .transformer import BlockBiasFunction, PromptedTransformer

CPU_CHUNK_TOKENS = 768
GPU_CHUNK_TOKENS = 16_384
# A token's activations take about 0.25 MB. Past this many, the backward pass recomputes them.
MAX_STORED_TOKENS = 12_000


@dataclass
class Sequences:
    """Tokenized texts, in which prompts replace consecutive placeholder tokens.

    Attributes:
        tokens: [S, 77], padded with zeros.
        prompt_position: [S], the position of the first placeholder.
        counts: [S, K, L, L], how often each of K relation types links two positions.
        max_length: A bound on the lengths, which a GPU then need not report to the host.
    """

    tokens: Tensor
    prompt_position: Tensor
    counts: Tensor | None = None
    max_length: int | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Tensor | slice) -> Sequences:
        counts = None if self.counts is None else self.counts[rows]
        return Sequences(self.tokens[rows], self.prompt_position[rows], counts, self.max_length)

    def to(self, device: torch.device) -> Sequences:
        counts = None if self.counts is None else self.counts.to(device)
        tokens = self.tokens.to(device)
        max_length = int(self.ends.max()) + 1 if tokens.is_cuda else None
        return Sequences(tokens, self.prompt_position.to(device), counts, max_length)

    def fits_one_batch(self, count: int) -> bool:
        """Whether ``count`` of these are encoded together, with no device synchronization."""
        return self.max_length is not None and count * self.max_length <= MAX_STORED_TOKENS

    @property
    def ends(self) -> Tensor:
        """[S], the position of the end token, which has the highest id."""
        return self.tokens.argmax(dim=1)


@dataclass
class _TransformerInputs:
    """The transformer's arguments, with the prompt tokens moved after the word tokens."""

    words: Tensor
    readout: Tensor
    prompts: list[Tensor]
    bias: BlockBiasFunction
    positions: Tensor


class TextTower(nn.Module):
    """A frozen causal text transformer.

    Sequences of similar length are encoded together and truncated after their last end token, which
    under the causal mask changes nothing.
    """

    def __init__(self, clip_model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.embeddings = clip_model.token_embedding.weight
        self.positions = clip_model.positional_embedding
        self.projection = clip_model.text_projection
        self.width = self.embeddings.shape[1]
        self.last_norm = clip_model.ln_final
        self.transformer = PromptedTransformer(clip_model.transformer, dtype)

    def forward(
        self, sequences: Sequences, prompts: Tensor, bias_scales: Tensor | None = None
    ) -> Tensor:
        """Unit features [S, d].

        Args:
            sequences: The texts.
            prompts: [blocks, S or 1, P, D], for the first blocks.
            bias_scales: [depth, K]. Block b adds ``bias_scales[b] . counts`` to its scores.
        """
        prompts = prompts.expand(-1, len(sequences), -1, -1)
        if sequences.fits_one_batch(len(sequences)):
            return self.project(self._compute_end_states(sequences, prompts, bias_scales))
        sequences = replace(sequences, max_length=None)
        chunks = self._split_by_length(sequences)
        order = torch.cat(chunks)
        prompts = prompts[:, order]
        recompute = torch.is_grad_enabled() and sequences.ends.sum() > MAX_STORED_TOKENS
        states = []
        for rows, part in zip(chunks, prompts.split([len(rows) for rows in chunks], dim=1)):
            inputs = (sequences[rows], part, bias_scales)
            if recompute:
                states.append(checkpoint(self._compute_end_states, *inputs, use_reentrant=False))
            else:
                states.append(self._compute_end_states(*inputs))
        return self.project(torch.cat(states)[order.argsort()])

    def compute_hidden_states(self, tokens: Tensor) -> Tensor:
        """The end token's state after each block, [S, depth, D], of texts without prompts."""
        sequences = Sequences(tokens, tokens.new_ones(len(tokens)))
        hidden_states = self.embeddings.new_empty(len(tokens), self.transformer.depth, self.width)
        for rows in self._split_by_length(sequences):
            no_prompts = self.embeddings.new_empty(1, len(rows), 0, self.width)
            inputs = self._prepare_inputs(sequences[rows], no_prompts, None)
            _, *outputs = self.transformer.iterate_block_inputs(inputs.words, (), inputs.bias)
            states = [select_tokens(output, inputs.readout) for output in outputs]
            states.append(self.transformer.blocks[-1](outputs[-1], inputs.bias(-1), inputs.readout))
            hidden_states[rows] = torch.cat(states, dim=1)
        return hidden_states

    def project(self, states: Tensor) -> Tensor:
        """Final states [..., D] -> unit features [..., d]."""
        return F.normalize(self.last_norm(states) @ self.projection, dim=-1)

    def last_attention(
        self, sequences: Sequences, prompts: Tensor, bias_scales: Tensor | None = None
    ) -> Tensor:
        """The end token's attention weights in the last block: [S, L], the mean of the heads."""
        inputs = self._prepare_inputs(
            sequences, prompts.expand(-1, len(sequences), -1, -1), bias_scales
        )
        *_, tokens = self.transformer.iterate_block_inputs(
            inputs.words, inputs.prompts, inputs.bias
        )
        weights = self.transformer.blocks[-1].compute_attention(
            tokens, inputs.bias(-1), inputs.readout
        )
        return weights.mean(dim=1)[:, 0].gather(1, inputs.positions.argsort(dim=1))

    def _split_by_length(self, sequences: Sequences) -> tuple[Tensor, ...]:
        max_tokens = CPU_CHUNK_TOKENS if sequences.tokens.is_cpu else GPU_CHUNK_TOKENS
        ends = sequences.ends
        return ends.argsort(stable=True).split(max_tokens // int(ends.max()))

    def _compute_end_states(
        self, sequences: Sequences, prompts: Tensor, bias_scales: Tensor | None
    ) -> Tensor:
        inputs = self._prepare_inputs(sequences, prompts, bias_scales)
        return self.transformer(inputs.words, inputs.readout, inputs.prompts, inputs.bias)

    def _prepare_inputs(
        self, sequences: Sequences, prompts: Tensor, bias_scales: Tensor | None
    ) -> _TransformerInputs:
        num_prompts, length = (
            prompts.shape[2],
            sequences.max_length or int(sequences.ends.max()) + 1,
        )
        steps = torch.arange(length, device=prompts.device)
        first, word_steps = sequences.prompt_position[:, None], steps[: length - num_prompts]
        word_positions = word_steps + num_prompts * (word_steps >= first)
        prompt_positions = first + steps[:num_prompts]
        positions = torch.cat([word_positions, prompt_positions], dim=1)
        queries, keys = positions[:, :, None], positions[:, None]
        causal = torch.where(keys > queries, -torch.inf, 0.0)
        counts = None
        if sequences.counts is not None:
            rows = torch.arange(len(sequences), device=prompts.device)[:, None, None]
            counts = sequences.counts[rows, :, queries, keys].float()

        def bias(block: int) -> Tensor:
            if counts is None or bias_scales is None:
                return causal
            return causal + counts @ bias_scales[block]

        words = self.embeddings[sequences.tokens.gather(1, word_positions)]
        return _TransformerInputs(
            words=words + self.positions[word_positions],
            readout=sequences.ends - num_prompts,
            # Only the input of the first block gets position embeddings.
            prompts=[prompts[0] + self.positions[prompt_positions], *prompts[1:]],
            bias=bias,
            positions=positions,
        )
