"""HPT against outputs of its reference implementation."""

import json
import math

import numpy as np
import open_clip
import pytest
import torch
from mmrahp_hpt.language.knowledge import ClassSet
from mmrahp_hpt.language.sequences import SequenceFormat

FEATURES = dict(atol=1e-5, rtol=0)
LOGITS = dict(atol=1e-3, rtol=0)


def list_learned_tensors(model):
    """In the order of the manifest."""
    text, image = model.text_encoder, model.image_encoder
    return [
        text.text_input,
        text.text_global,
        text.generator.weight,
        text.generator.bias,
        image.visual_input,
        image.visual_deep,
        text.lambda_e2e,
        text.lambda_e2a,
    ]


@pytest.fixture
def build_golden_model(golden, build_model):
    def build(**backbone):
        model = build_model('base_to_new/hpt', **backbone)
        for tensor, entry in zip(list_learned_tensors(model), golden['parameters'], strict=True):
            steps = torch.arange(math.prod(entry['shape']), dtype=torch.float64) + entry['offset']
            tensor.data.copy_((entry['amplitude'] * steps.sin()).view(entry['shape']))
        model.set_classes(golden['classes'])
        return model

    return build


@pytest.mark.parametrize(
    ('split', 'title', 'expected'),
    [
        ('eurosat/split_zhou_EuroSAT.json', 'EuroSAT', 'eurosat_base.npz'),
        (
            'oxford_flowers/split_zhou_OxfordFlowers.json',
            'OxfordFlowers',
            'flowers_base_counts.npz',
        ),
    ],
)
def test_sequences_on_research_data_equal_reference(shared_data, split, title, expected):
    expected = np.load(shared_data / 'golden/hpt' / expected)
    label_to_name = {
        label: name for _, label, name in json.loads((shared_data / split).read_text())['test']
    }
    names = [label_to_name[label] for label in range(len(expected['tokens']))]
    classes = ClassSet(names, language=shared_data / f'gpt_data/structure/{title}.json')
    sequences = SequenceFormat(num_prompts=7).build(
        open_clip.get_tokenizer('ViT-B-16-quickgelu'),
        [name for name in classes.names for _ in range(5)],
        sum(classes.get_descriptions(5), []),
    )
    np.testing.assert_array_equal(sequences.tokens.view(-1, 5, 77), expected['tokens'])
    np.testing.assert_array_equal(
        sequences.counts[:, 0].view(-1, 5, 77, 77), expected['counts_e2e']
    )
    np.testing.assert_array_equal(
        sequences.counts[:, 1].view(-1, 5, 77, 77), expected['counts_e2a']
    )


@torch.no_grad()
def test_forward_in_float32_matches_reference(golden, build_golden_model):
    model, images = build_golden_model().eval(), golden['images']
    assert sum(tensor.numel() for tensor in model.state_dict().values()) == 295_960
    tower, text = model.backbone.image, model.text_encoder
    features = dict(
        pixel_probe=((images - tower.mean) / tower.std)[..., ::32, ::32],
        text_frozen=text.frozen_features,
        text_features=model.get_class_features(),
        text_per_structure=torch.stack([text.encode(torch.full([5], i)) for i in range(5)], dim=1),
        image_frozen=model.encode_frozen_images(images),
        image_prompted=model.image_encoder(tower.embed(images)),
    )
    torch.testing.assert_close(features, {key: golden[key] for key in features}, **FEATURES)
    logits = dict(zip(['logits_i', 'logits_t'], model.compute_path_logits(images)))
    logits['logits'] = model.head(*logits.values())
    torch.testing.assert_close(logits, {key: golden[key] for key in logits}, **LOGITS)


def run_training_step(model, golden, monkeypatch):
    monkeypatch.setattr(torch, 'randint', lambda high, size: torch.arange(5))
    losses = model.train()(golden['images'], golden['labels'], mode='loss')
    sum(losses.values()).backward()
    norms = torch.stack([tensor.grad.norm() for tensor in list_learned_tensors(model)])
    return torch.stack(list(losses.values())), norms


def test_backward_in_float32_matches_reference(golden, build_golden_model, monkeypatch):
    model = build_golden_model()
    losses, norms = run_training_step(model, golden, monkeypatch)
    torch.testing.assert_close(losses, golden['train_losses'].float(), atol=1e-4, rtol=0)
    torch.testing.assert_close(norms, golden['grad_norms'].float(), atol=0, rtol=1e-3)
    for name in ('lambda_e2e', 'lambda_e2a'):
        gradient = getattr(model.text_encoder, name).grad
        torch.testing.assert_close(gradient, golden[f'grad_{name}'], **FEATURES)


def test_training_step_in_bfloat16_is_close_to_reference(golden, build_golden_model, monkeypatch):
    model = build_golden_model(precision='bfloat16')
    with torch.no_grad():
        torch.testing.assert_close(
            model.eval()(golden['images']), golden['logits'], atol=0.15, rtol=0
        )
    losses, norms = run_training_step(model, golden, monkeypatch)
    torch.testing.assert_close(losses, golden['train_losses'].float(), atol=0.1, rtol=0)
    torch.testing.assert_close(norms, golden['grad_norms'].float(), atol=0, rtol=0.15)
