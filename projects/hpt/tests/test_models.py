"""Each method against a reference loop over open_clip's blocks, on untrimmed sequences."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mmrahp_hpt.backbone import text as text_module
from mmrahp_hpt.backbone.clip import get_backbone
from mmrahp_hpt.backbone.text import Sequences
from mmrahp_hpt.language.knowledge import ClassSet, Language
from mmrahp_hpt.settings import configs_dir

from mmrahp.utils.errors import InputError
from projects.hpt.tests.tiny_backbone import TINY_CLIP

NAMES = ['rose', 'bird_of_paradise', 'sweet pea']
SPACED_NAMES = ['rose', 'bird of paradise', 'sweet pea']
IMAGES = torch.randint(256, (2, 3, 224, 224), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.tensor([2, 0])
CONFIGS = sorted(
    str(path.relative_to(configs_dir()).with_suffix(''))
    for path in configs_dir().glob('[!_]*/*.py')
)
TOLERANCE = dict(atol=1e-4, rtol=1e-4)


def encode_reference_text(text, prompts=(), start=1, biases=(0,) * 12):
    """One text's unit feature, and its end token's state after each block."""
    model, tokens = TINY_CLIP.model, TINY_CLIP.tokenizer([text])
    x, states = model.token_embedding(tokens)[0], []
    for index, block in enumerate(model.transformer.resblocks):
        if index < len(prompts):
            x = torch.cat([x[:start], prompts[index], x[start + len(prompts[index]) :]])
        if index == 0:
            x = x + model.positional_embedding
        x = block(x[None], attn_mask=model.attn_mask + biases[index])[0]
        states.append(x[tokens.argmax()])
    return F.normalize(model.ln_final(states[-1]) @ model.text_projection, dim=0), states


def encode_reference_texts(template, prompts=()):
    return torch.stack(
        [encode_reference_text(template.format(name), prompts)[0] for name in SPACED_NAMES]
    )


def encode_reference_images(prompts=()):
    visual = TINY_CLIP.model.visual
    mean, std = (torch.tensor(visual.preprocess_cfg[key]).view(3, 1, 1) for key in ('mean', 'std'))
    x = visual.conv1((IMAGES / 255 - mean) / std).flatten(2).mT
    x = torch.cat([visual.class_embedding.expand(2, 1, -1), x], 1) + visual.positional_embedding
    for index, block in enumerate(visual.transformer.resblocks):
        if index < len(prompts):
            x = torch.cat([x[:, :5], prompts[index].expand(2, -1, -1)], 1)
        x = block(visual.ln_pre(x) if index == 0 else x)
    return F.normalize(visual.ln_post(x[:, 0]) @ visual.proj, dim=1)


def assert_same_logits_and_gradients(model, cosines):
    logits, expected = model(IMAGES), model.backbone.logit_scale * cosines
    torch.testing.assert_close(logits, expected, **TOLERANCE)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(F.cross_entropy(values, LABELS), list(model.parameters()))
        for values in (logits, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, **TOLERANCE)


@pytest.fixture
def build_with_classes(tiny_backbone, build_model, tmp_path, write_language):
    classes = ClassSet(NAMES, 'a drawing of {}.', write_language(tmp_path, 'plants', SPACED_NAMES))

    def build(config):
        model = build_model(config)
        model.set_classes(classes)
        return model

    return build


def test_zero_shot_with_template_matches_reference(build_with_classes):
    model = build_with_classes('base_to_new/clip')
    cosines = encode_reference_images() @ encode_reference_texts('a drawing of {}.').T
    torch.testing.assert_close(model(IMAGES), model.backbone.logit_scale * cosines, **TOLERANCE)


def test_coop_with_default_config_matches_reference(build_with_classes):
    model = build_with_classes('base_to_new/coop')
    texts = encode_reference_texts('X ' * 16 + '{}.', model.text_encoder.context)
    assert_same_logits_and_gradients(model, encode_reference_images() @ texts.T)


def test_cocoop_with_default_config_matches_reference(build_with_classes):
    model = build_with_classes('base_to_new/cocoop')
    context = model.text_encoder.context
    words = TINY_CLIP.model.token_embedding(TINY_CLIP.tokenizer(['a photo of a']))
    torch.testing.assert_close(context, words[:, 1:5])
    cosines = [
        encode_reference_texts('a photo of a {}.', context + model.meta_net(image)) @ image
        for image in encode_reference_images()
    ]
    assert_same_logits_and_gradients(model, torch.stack(cosines))


def test_maple_with_default_config_matches_reference(build_with_classes):
    model = build_with_classes('base_to_new/maple')
    context = model.text_encoder.context
    assert context.shape[:2] == (9, 2)
    images = encode_reference_images([f(text) for f, text in zip(model.couplings, context)])
    texts = encode_reference_texts('a photo of a {}.', context)
    assert_same_logits_and_gradients(model, images @ texts.T)


def test_hpt_with_paper_config_matches_reference(build_with_classes):
    model = build_with_classes('base_to_new/hpt_paper').eval()
    text = model.text_encoder
    text.lambda_e2e.data.normal_(std=4)
    text.lambda_e2a.data.normal_(std=4)
    features = []
    for name in SPACED_NAMES:
        states = [encode_reference_text(f'A {name}, view {i}.')[1] for i in range(5)]
        high = [torch.stack(block_states) for block_states in zip(*states)]
        shared = [text.text_input, *text.text_global]
        prompts = [torch.cat([g, h + text.generator(h)]) for g, h in zip(shared, high)]
        start = 1 + len(name.split())
        leaf, links = start + 8, torch.zeros(2, 77, 77)
        links[0, leaf + 2 : leaf + 4, leaf] = links[1, leaf + 5, leaf] = 1
        biases = [
            (e2e * links[0] + e2a * links[1]) / 16**0.5
            for e2e, e2a in zip(text.lambda_e2e, text.lambda_e2a)
        ]
        sequence = f'{name} X X X X X X X. leaf, long stem. green.'
        features.append(encode_reference_text(sequence, prompts, start, biases)[0])
    torch.testing.assert_close(model.get_class_features(), torch.stack(features), **TOLERANCE)
    first, second = model.compute_path_logits(IMAGES)
    torch.testing.assert_close(model(IMAGES).exp(), (first.softmax(1) + second.softmax(1)) / 2)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.integers(5, 80), min_size=1, max_size=3),
    num_prompts=st.integers(1, 3),
    start=st.integers(1, 3),
    depth=st.integers(1, 12),
)
def test_text_tower_with_any_prompt_position_matches_reference(
    tiny_backbone, lengths, num_prompts, start, depth
):
    torch.manual_seed(0)
    texts = [' '.join(['red', 'fox', 'runs'][i % 3] for i in range(n)) for n in lengths]
    prompts, bias_scales = torch.randn(depth, len(texts), num_prompts, 32), torch.randn(12, 2)
    counts = torch.randint(3, (len(texts), 2, 77, 77), dtype=torch.uint8)
    sequences = Sequences(TINY_CLIP.tokenizer(texts), torch.full([len(texts)], start), counts)
    biases = torch.einsum('bk,skij->sbij', bias_scales, counts.float())
    expected = [
        encode_reference_text(text, prompts[:, row], start, biases[row])[0]
        for row, text in enumerate(texts)
    ]
    features = tiny_backbone.text(sequences, prompts, bias_scales)
    torch.testing.assert_close(features, torch.stack(expected), **TOLERANCE)


def test_text_tower_with_activation_checkpointing_keeps_gradients(build_with_classes, monkeypatch):
    text = build_with_classes('base_to_new/hpt').text_encoder

    def step():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            features = text.encode(torch.arange(3))
        return sum(sizes), torch.autograd.grad(features[:, 0].sum(), list(text.parameters()))

    stored_size, gradients = step()
    monkeypatch.setattr(text_module, 'MAX_STORED_TOKENS', 0)
    monkeypatch.setattr(text_module, 'CPU_CHUNK_TOKENS', 40)
    recomputed_size, recomputed_gradients = step()
    assert recomputed_size < stored_size / 10
    torch.testing.assert_close(recomputed_gradients, gradients, **TOLERANCE)


@pytest.mark.parametrize('config', [name for name in CONFIGS if not name.endswith('/clip')])
def test_backward_with_any_config_reaches_all_parameters(build_with_classes, config):
    model = build_with_classes(config)
    sum(model(IMAGES, LABELS, mode='loss').values()).backward()
    unused_parameters = [name for name, weight in model.named_parameters() if not weight.grad.any()]
    # Without attributes, there are no entity-attribute relations.
    assert unused_parameters == ['text_encoder.lambda_e2a'] * config.endswith('entities-relations')


@pytest.mark.parametrize(
    ('config', 'text', 'uses_relations'),
    [
        ('global', 'X X rose.', False),
        ('global-high', 'X X X X X X X rose.', False),
        ('global-low', 'X X rose. leaf, long stem. green.', True),
        ('entities', 'X X X X X X X rose. leaf, long stem.', False),
        ('attributes', 'X X X X X X X rose. green.', False),
        ('entities-relations', 'X X X X X X X rose. leaf, long stem.', True),
        ('entities-attributes', 'X X X X X X X rose. leaf, long stem. green.', False),
        ('nh2', 'X X X X rose. leaf, long stem. green.', True),
    ],
)
def test_text_encoder_with_ablation_config_builds_expected_tokens(
    build_with_classes, config, text, uses_relations
):
    encoder = build_with_classes(f'ablations/hpt_{config}').text_encoder
    assert encoder.sequences.tokens[0].tolist() == TINY_CLIP.tokenizer([text])[0].tolist()
    assert hasattr(encoder, 'lambda_e2e') == uses_relations


def test_text_encoder_without_language_has_one_sequence_per_class(build_with_classes):
    model, name_only = build_with_classes('base_to_new/hpt').eval(), ClassSet(NAMES)
    sentences = {
        n: [item.text for item in items]
        for n, items in zip(SPACED_NAMES, name_only.get_descriptions(5))
    }
    graphs = {name: [{'Entities': [name]}] * 5 for name in SPACED_NAMES}
    model.set_classes(ClassSet(NAMES, language=Language(sentences, graphs, 'explicit templates')))
    assert len(model.text_encoder.sequences) == 15
    expected = model(IMAGES)
    model.set_classes(name_only)
    assert len(model.text_encoder.sequences) == 3
    torch.testing.assert_close(model(IMAGES), expected, **TOLERANCE)


def test_hpt_in_bfloat16_is_close_to_float32(tiny_backbone, build_model):
    outputs = []
    for precision in ('float32', 'bfloat16'):
        model = build_model('base_to_new/hpt', precision=precision)
        model.set_classes(ClassSet(NAMES))
        loss = sum(model(IMAGES, LABELS, mode='loss').values())
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        outputs.append((model.eval()(IMAGES), torch.cat([g.flatten() for g in gradients])))
    for expected, actual in zip(*outputs):
        assert 0 < (actual - expected).norm() / expected.norm() < 0.1


def test_class_features_after_training_or_set_classes_are_recomputed(build_with_classes):
    model = build_with_classes('base_to_new/coop').eval()
    before = model.get_class_features()
    assert model.get_class_features() is before
    model.train().text_encoder.context.data.normal_()
    after = model.eval().get_class_features()
    assert not torch.allclose(after, before)
    model.set_classes(ClassSet(NAMES[::-1]))
    torch.testing.assert_close(model.get_class_features(), after.flip(0), **TOLERANCE)


def test_phrase_attention_in_last_block_matches_reference(build_with_classes):
    model = build_with_classes('ablations/hpt_global')
    text, last = model.text_encoder, TINY_CLIP.model.transformer.resblocks[-1]
    seen = []
    with last.ln_1.register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
        prompts = [text.text_input, *text.text_global]
        encode_reference_text('X X rose. leaf, long stem. green.', prompts)
    projected = F.linear(seen[0][:13], last.attn.in_proj_weight, last.attn.in_proj_bias)
    query, key, _ = projected.view(13, 3, 2, 16).permute(1, 2, 0, 3)
    weights = (query @ key.mT / 4).softmax(-1)[:, 12].mean(0).tolist()
    expected = {'leaf': weights[5], 'long stem': weights[7] + weights[8], 'green': weights[10]}
    assert text.compute_phrase_attention(model.classes)[0] == pytest.approx(expected, abs=1e-5)


def test_feature_cache_with_repeated_image_encodes_once(tiny_backbone, monkeypatch, tmp_path):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))
    backbone, batches = tiny_backbone, []
    cache = backbone.cached_image_features
    monkeypatch.setattr(
        cache, 'encode', lambda x: batches.append(len(x)) or backbone.image.encode(x)
    )
    cache(IMAGES[:1])
    torch.testing.assert_close(cache(IMAGES[[1, 0, 1]]), encode_reference_images()[[1, 0, 1]])
    assert batches == [1, 1]
    expected, path = cache(IMAGES), next(tmp_path.rglob('*.sqlite'))
    row = expected[0].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(row, row[::-1]))
    torch.testing.assert_close(cache(IMAGES), expected)
    assert batches == [1, 1, 1]
    path.write_text('corrupt' * 100)
    torch.testing.assert_close(cache(IMAGES), expected)
    monkeypatch.setenv('MMRAHP_CACHE', __file__)  # No directory can be created under a file.
    torch.testing.assert_close(cache(IMAGES), expected)


@pytest.mark.parametrize('method', ['clip', 'coop', 'hpt'])
def test_set_classes_past_token_limit_raises_and_keeps_classes(tiny_backbone, build_model, method):
    model = build_model(f'base_to_new/{method}').eval()
    model.set_classes(ClassSet(NAMES))
    expected = model(IMAGES)
    # The name is within the token limit, but the formatted template is not.
    classes = ClassSet(['rose', 'x ' * 50 + 'y'], 'a ' * 30 + '{}')
    for method_under_test in (model.check_classes, model.set_classes):
        with pytest.raises(InputError, match='token limit'):
            method_under_test(classes)
    torch.testing.assert_close(model(IMAGES), expected)


def test_backbone_after_device_change_is_replaced(tiny_backbone, build_model, monkeypatch):
    model = build_model('base_to_new/hpt').eval()
    model.set_classes(ClassSet(NAMES))
    expected, cpu_backbone = model(IMAGES), model.backbone
    # A stub of a backbone on another device.
    for module in (model, model.text_encoder, model.image_encoder):
        module.backbone = SimpleNamespace(device=torch.device('cpu', 0))
    model.template_features = None
    model.to('cpu')
    assert model.text_encoder.backbone is model.image_encoder.backbone is cpu_backbone
    torch.testing.assert_close(model(IMAGES), expected)


@pytest.mark.parametrize('name', ['RN50', 'ViT-B-16-SigLIP', 'convnext_base', 'coca_ViT-B-32'])
def test_get_backbone_with_unsupported_architecture_raises(name):
    with pytest.raises(InputError, match='cannot take prompts'):
        get_backbone(name)
