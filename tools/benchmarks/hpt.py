"""HPT on Flowers' 51 base classes: a training step and a test batch, against the reference."""

import copy
from functools import partial
from typing import Any

import torch
from benchmarks.harness import Row, time_in_turn
from mmrahp_hpt.datasets import BenchmarkDataset
from mmrahp_hpt.settings import load_method_config
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate

from mmrahp.encoders.precision import get_compute_dtype, get_default_device
from mmrahp.registry import MODELS

TRAIN_BATCH, TEST_BATCH = 8, 100


class ReferenceHPT:
    """The reference implementation's computation: open_clip's float32 blocks on all tokens.

    It pads to 77 tokens, forms every graph's bias in each step, and encodes all classes again for
    each test batch. It skips tokenization, and reuses the frozen text features of ``model``.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.clip = model, model.backbone.clip.model

    def encode_images(self, images: Tensor, prompted: bool) -> Tensor:
        visual, tower = self.clip.visual, self.model.backbone.image
        learned = self.model.image_encoder
        x = visual.conv1((images - tower.mean) / tower.std).flatten(2).mT
        x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], dim=1)
        x, length = x + visual.positional_embedding, x.shape[1]
        for index, block in enumerate(visual.transformer.resblocks):
            if prompted:
                prompts = learned.visual_deep[index - 1] if index else learned.visual_input
                x = torch.cat([x[:, :length], prompts.expand(len(x), -1, -1)], dim=1)
            x = block(x if index else visual.ln_pre(x))
        return F.normalize(visual.ln_post(x[:, 0]) @ visual.proj, dim=-1)

    def encode_texts(self, training: bool) -> Tensor:
        text, clip = self.model.text_encoder, self.clip
        count, num_graphs = len(text.frozen_features), text.num_graphs
        indices = torch.arange(count * num_graphs)
        if training:
            indices = torch.arange(count) * num_graphs + torch.randint(num_graphs, (count,))
        bias_scales = torch.stack([text.lambda_e2e, text.lambda_e2a], dim=1)
        biases = torch.einsum('bk,skij->bsij', bias_scales, text.sequences.counts.float())[
            :, indices
        ]
        tokens = text.sequences.tokens[indices]
        x = clip.token_embedding(tokens)
        for index, block in enumerate(clip.transformer.resblocks):
            prompts = text.text_input.expand(len(x), -1, -1)
            if index:
                states = text.description_states[index - 1, indices // num_graphs]
                shared = text.text_global[index - 1].expand(len(x), -1, -1)
                prompts = torch.cat([shared, states + text.generator(states)], dim=1)
            x = torch.cat([x[:, :1], prompts, x[:, 1 + prompts.shape[1] :]], dim=1)
            mask = (biases[index] + clip.attn_mask).repeat_interleave(block.attn.num_heads, dim=0)
            x = block(x if index else x + clip.positional_embedding, attn_mask=mask)
        ends = clip.ln_final(x)[torch.arange(len(x)), tokens.argmax(dim=1)]
        features = F.normalize(ends @ clip.text_projection, dim=-1)
        return F.normalize(features.view(count, -1, features.shape[1]).mean(dim=1), dim=-1)

    def compute_path_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        return (
            model.compute_logits(
                self.encode_images(images, True), model.text_encoder.frozen_features
            ),
            model.compute_logits(
                self.encode_images(images, False), self.encode_texts(model.training)
            ),
        )


class _Implementation:
    """One implementation of HPT, with the results of its last training step and test batch."""

    def __init__(self, model: Any, compute_path_logits: Any) -> None:
        self.model, self.compute_path_logits = model, compute_path_logits

    def run_step(self, batch: dict[str, Tensor]) -> None:
        torch.manual_seed(0)
        self.model.train().zero_grad()
        losses = self.model.head.loss(*self.compute_path_logits(batch['inputs']), batch['labels'])
        torch.stack(list(losses.values())).sum().backward()
        self.gradient = torch.cat([w.grad.flatten() for w in self.model.parameters()]).cpu()

    @torch.no_grad()
    def run_test(self, batch: dict[str, Tensor]) -> None:
        # This clears the class features, so the batch's time includes encoding all classes.
        self.model.eval()
        self.logits = self.model.head(*self.compute_path_logits(batch['inputs'])).cpu()


def sample_batch(dataset: BenchmarkDataset, size: int) -> dict[str, Tensor]:
    indices = torch.linspace(0, len(dataset) - 1, size).long().tolist()
    batch = default_collate([dataset[index] for index in indices])
    return {key: value.to(get_default_device()) for key, value in batch.items()}


def build_hpt(precision: str, dataset: BenchmarkDataset) -> Any:
    cfg = load_method_config('hpt', 'base_to_new', {'model.backbone.precision': precision})
    torch.manual_seed(0)
    model = MODELS.build(cfg.model).to(get_default_device())
    model.set_classes(dataset.classes)
    for bias_scales in (model.text_encoder.lambda_e2e, model.text_encoder.lambda_e2a):
        bias_scales.data.fill_(0.5)
    return model


def run() -> list[Row]:
    flowers = partial(BenchmarkDataset, 'oxford_flowers', subset='base')
    training = flowers('train', dict(type='RandomView'), shots=16)
    torch.manual_seed(0)
    train_batch = sample_batch(training, TRAIN_BATCH)
    test_batch = sample_batch(flowers('test', dict(type='CenterView')), TEST_BATCH)

    reduced = str(get_compute_dtype(get_default_device())).removeprefix('torch.')
    models = {precision: build_hpt(precision, training) for precision in ('float32', reduced)}
    optimized = {
        precision: _Implementation(model, model.compute_path_logits)
        for precision, model in models.items()
    }
    model_copy = copy.deepcopy(models['float32'])
    reference = _Implementation(model_copy, ReferenceHPT(model_copy).compute_path_logits)
    impls = [reference, *optimized.values()]
    steps = time_in_turn(*(partial(impl.run_step, train_batch) for impl in impls), rounds=1)
    tests = time_in_turn(
        *(partial(impl.run_test, test_batch) for impl in impls),
        rounds=1,
        warm_up=False,
    )

    rows, baseline = [], 'reference, float32'
    for (precision, impl), step, test in zip(optimized.items(), steps[1:], tests[1:]):
        error = (impl.gradient - reference.gradient).norm() / reference.gradient.norm()
        work = f'HPT training step, Flowers, {TRAIN_BATCH} images, {precision}'
        rows.append(Row(work, step, baseline, steps[0], f'gradient within {error:.1e} of its norm'))
        match_count = (impl.logits.argmax(dim=1) == reference.logits.argmax(dim=1)).sum()
        max_difference = (impl.logits - reference.logits).abs().max()
        work = f'HPT test batch, Flowers, {TEST_BATCH} images, nothing cached, {precision}'
        check = (
            f'the same class for {match_count} of {TEST_BATCH}; logits within {max_difference:.1e}'
        )
        rows.append(Row(work, test, baseline, tests[0], check))
    return rows
