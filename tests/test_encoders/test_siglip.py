import io
import json
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torchvision.io import decode_image

from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.hub import load_pretrained
from mmrahp.encoders.int8 import has_int8
from mmrahp.encoders.siglip import SigLIP2, extract_cached_tokens
from mmrahp.utils.errors import InputError

CPU = torch.device('cpu')
BOXES = torch.tensor([[0.5, 0, 1, 0.5], [0, 0, 1, 1], [0.1, 0.3, 0.33, 0.9], [0.5, 0, 1, 0.5]])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))


@pytest.fixture(scope='module')
def encoder():
    return SigLIP2(CPU, precision='float32')


@pytest.fixture(scope='module')
def image(sample_images):
    return decode_image(sample_images / 'motorcycle.jpg')


@pytest.fixture(scope='module')
def tokens(encoder, image):
    return encoder.extract_tokens([image])[0]


@pytest.fixture(scope='module')
def reference(encoder):
    from transformers import SiglipModel

    return load_pretrained(SiglipModel, encoder.name).requires_grad_(False)


def test_tokens_and_image_embedding_match_transformers(encoder, reference, image, tokens):
    from transformers import AutoImageProcessor

    inputs = load_pretrained(AutoImageProcessor, encoder.name)([image], return_tensors='pt')
    expected = reference.vision_model(**inputs)
    torch.testing.assert_close(tokens, expected.last_hidden_state[0], atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(encoder.encode_images([image]), F.normalize(expected.pooler_output))
    assert encoder.embed_dim == expected.pooler_output.shape[1]


def test_text_embeddings_match_transformers(encoder, reference, caplog):
    from transformers import AutoTokenizer

    texts = ['A Man riding a horse.', '', 'Café, 猫 & 🙂!', 'very ' * 100]
    token_ids = load_pretrained(AutoTokenizer, encoder.name)(
        [text.lower() for text in texts], padding='max_length', max_length=64, truncation=True
    ).input_ids
    expected = F.normalize(reference.text_model(torch.tensor(token_ids)).pooler_output)
    with torch.autocast('cpu', torch.bfloat16):
        torch.testing.assert_close(encoder.encode_text(texts, truncate=True), expected)
    assert 'truncating 1 descriptions' in caplog.text


def test_text_past_64_tokens_is_rejected_even_if_cached_truncated(encoder):
    cat, dog = encoder.encode_text(['x ' * 62 + 'cat', 'x ' * 62 + 'dog'])
    assert not torch.equal(cat, dog)
    encoder.encode_text(['x ' * 63 + 'cat'], truncate=True)
    with pytest.raises(InputError, match="65 tokens, and SigLIP 2's token limit is 64"):
        encoder.encode_text(['x ' * 63 + 'cat'])
    with pytest.raises(InputError, match='end-of-text'):
        encoder.encode_text(['on <eos> top'])


def test_pooling_weights_each_patch_by_its_coverage(encoder, reference, tokens):
    # Half of patch 15 and all of patch 16: the same as one copy of 15 and two of 16.
    box = torch.tensor([[1.5, 1, 3, 2]]) / 14
    expected = F.normalize(reference.vision_model.head(tokens[None, [15, 16, 16]]))
    torch.testing.assert_close(encoder.pool_regions(tokens, box), expected, atol=1e-4, rtol=0)


def test_empty_or_outside_box_pools_the_nearest_patch(encoder, reference, tokens):
    boxes = torch.tensor([[1, 1, 1, 1], [-2, -2, -1, -1], [0.1, 0.1, 0.1, 0.1]])
    expected = F.normalize(reference.vision_model.head(tokens[[195, 0, 15], None]))
    torch.testing.assert_close(encoder.pool_regions(tokens, boxes), expected)
    assert encoder.pool_regions(tokens, boxes[:0]).shape == (0, encoder.embed_dim)


def test_regions_selects_pooling_or_cropping(encoder, image, tokens, monkeypatch):
    boxes = BOXES * torch.tensor(image.shape[:0:-1]).repeat(2)
    expected = torch.cat([encoder.pool_regions(tokens, box[None]) for box in BOXES])
    torch.testing.assert_close(encoder.encode_regions(image, boxes), expected)
    monkeypatch.setattr(encoder, 'regions', 'crop')
    actual = encoder.encode_regions(image, torch.tensor([[10, 20, 300, 90]]))
    torch.testing.assert_close(actual, encoder.encode_images([image[:, 20:90, 10:300]]))
    with pytest.raises(InputError, match="not 'mean'"):
        build_encoder(dict(type='SigLIP2', regions='mean'))


@pytest.mark.parametrize('precision', ['int8', 'bfloat16', 'float16'])
def test_reduced_precision_is_close_to_float32(encoder, image, tokens, precision):
    if precision == 'int8' and not has_int8():
        pytest.skip('needs an x86 CPU with AVX2')
    [actual] = SigLIP2(CPU, precision=precision).extract_tokens([image])
    assert F.cosine_similarity(actual, tokens).mean() > 0.99
    regions = (encoder.pool_regions(values, BOXES) for values in (actual, tokens))
    assert F.cosine_similarity(*regions).min() > 0.99


def test_cached_tokens_run_the_tower_once(encoder, image, tokens, monkeypatch):
    assert torch.equal(extract_cached_tokens(encoder, image), tokens.half().float())
    monkeypatch.setattr(encoder, 'extract_tokens', lambda images: 1 / 0)
    assert torch.equal(extract_cached_tokens(encoder, image), tokens.half().float())
    with pytest.raises(ZeroDivisionError):
        extract_cached_tokens(encoder, image.flip(2))


@pytest.mark.filterwarnings('ignore')
def test_pooling_in_onnx_takes_any_number_of_boxes(encoder, tokens):
    onnxruntime = pytest.importorskip('onnxruntime')
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = SigLIP2(CPU).pool_regions
    with torch.backends.mkldnn.flags(enabled=False):
        module(tokens, BOXES)
    options = dict(input_names=['tokens', 'boxes'], dynamic_axes={'boxes': {0: 'n'}})
    torch.onnx.export(module, (tokens, BOXES[:2]), file, dynamo=False, opset_version=18, **options)
    session = onnxruntime.InferenceSession(file.getvalue())
    [actual] = session.run(None, dict(tokens=tokens.numpy(), boxes=BOXES.numpy()))
    torch.testing.assert_close(torch.from_numpy(actual), encoder.pool_regions(tokens, BOXES))


def test_cached_texts_load_no_tower_and_do_not_import_transformers(encoder):
    expected = encoder.encode_text(['a cat'])
    code = (
        'import sys; from mmrahp.encoders.base import build_encoder;'
        'encoder = build_encoder(dict(type="SigLIP2"));'
        'print(encoder.encode_text(["A cat"]).tolist(), "transformers" in sys.modules,'
        '{"_text_tower", "_image_tower", "_tokenizer"} & {*vars(encoder)})'
    )
    output = subprocess.check_output([sys.executable, '-c', code], text=True)
    assert output == f'{expected.tolist()} False set()\n'


@pytest.mark.parametrize(
    ('content', 'cause'),
    [(json.dumps(dict(model_type='clip')), "is 'clip'"), ('{', 'invalid JSON')],
)
def test_invalid_config_in_models_directory_is_rejected(tmp_path, monkeypatch, content, cause):
    monkeypatch.setenv('MMRAHP_MODELS', str(tmp_path))
    (tmp_path / 'org/model').mkdir(parents=True)
    (tmp_path / 'org/model/config.json').write_text(content)
    with pytest.raises(InputError, match=f'config.json: .*{cause}'):
        SigLIP2(CPU, 'org/model').encode_text(['a cat'])
