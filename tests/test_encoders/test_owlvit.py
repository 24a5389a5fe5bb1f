import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import save_file
from torchvision.ops import box_convert, box_iou

from mmrahp.encoders.hub import resolve_model_file
from mmrahp.encoders.int8 import Int8Linear, RotatedInt8Linear, has_int8
from mmrahp.encoders.owlvit import OwlViT
from mmrahp.encoders.patch_cache import cached_patches
from mmrahp.encoders.precision import FrozenLinear, get_compute_dtype, get_detector_dtype, matmul
from mmrahp.utils.errors import InputError

NAME = 'google/owlvit-base-patch32'
needs_int8 = pytest.mark.skipif(not has_int8(), reason='needs an x86 CPU with AVX2')
TEXTS = ['a photo of a hat', 'a photo of a pair of glasses']


@pytest.fixture(scope='module')
def image():
    return Image.open(get_sample_data('grace_hopper.jpg')).convert('RGB')


@pytest.fixture(scope='module')
def pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@pytest.fixture(scope='module')
def detector():
    return OwlViT(NAME, 'float32', torch.device('cpu'))


def test_owlvit_matches_transformers(detector, image, pixels):
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    inputs = OwlViTProcessor.from_pretrained(NAME)(text=[TEXTS], images=image, return_tensors='pt')
    with torch.no_grad():
        expected = OwlViTForObjectDetection.from_pretrained(NAME)(**inputs)
    patches = detector.encode_image(pixels)
    logits = patches.logits(detector.encode_text(TEXTS))
    boxes = box_convert(expected.pred_boxes[0], 'cxcywh', 'xyxy').clamp(0, 1)
    torch.testing.assert_close(logits, expected.logits[0], atol=0.02, rtol=0)
    torch.testing.assert_close(patches.boxes, boxes, atol=0.002, rtol=0)
    assert detector.get_dims() == (patches.tokens.shape[1], expected.text_embeds.shape[-1])


def test_cached_patches_match_and_run_the_detector_once(detector, pixels, tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))
    direct, first = detector.encode_image(pixels), cached_patches(detector, pixels)
    monkeypatch.setattr(detector, 'encode_image', lambda image: 1 / 0)
    for exact, stored, reread in zip(direct, first, cached_patches(detector, pixels)):
        torch.testing.assert_close(stored, exact, rtol=1e-3, atol=1e-4)
        assert torch.equal(stored, reread)
    with pytest.raises(ZeroDivisionError):
        cached_patches(detector, pixels.flip(2))


def test_frozen_linear_matches_linear():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 5), torch.randn(2, 3, 8)
    frozen = FrozenLinear(layer.weight, layer.bias, swish=True)
    torch.testing.assert_close(frozen(x), torch.nn.functional.silu(layer(x)))


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
@given(seed=st.integers(0, 99))
def test_emulated_16_bit_product_matches_torch(dtype, seed):
    torch.manual_seed(seed)
    # Small integer sums are exact in any order, and the fractions must be rounded away first.
    x, weight = (torch.randint(-30, 30, shape) * (1 + 2**-13) for shape in ((3, 40), (5, 40)))
    expected = x.to(dtype) @ weight.to(dtype).T
    exact = dict(atol=0, rtol=0)
    torch.testing.assert_close(FrozenLinear(weight, None, dtype)(x), expected, **exact)
    torch.testing.assert_close(matmul(x.to(dtype), weight.to(dtype).T), expected, **exact)


@needs_int8
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 30), st.integers(0, 99))
def test_int8_error_at_any_token_scale_is_within_the_bound(rows, inputs, outputs, seed):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(inputs, outputs).requires_grad_(False)
    x = (torch.randn(rows, inputs) + torch.randn(rows, 1)) * 10 ** (4 * torch.rand(rows, 1) - 2)
    input_error = (x.amax(1) - x.amin(1))[:, None] / 255 / 2
    weight_error = layer.weight.abs().amax(1) / 63 / 2
    sizes = x.abs().sum(1, keepdim=True)
    bound = (sizes + inputs * input_error) * weight_error + input_error * layer.weight.abs().sum(1)
    error = (Int8Linear(layer.weight, layer.bias)(x) - layer(x)).abs()
    assert (error <= bound + 1e-5 * (1 + sizes)).all()


@needs_int8
@pytest.mark.parametrize('width', [7, 64, 80])
def test_rotated_int8_matches_linear_at_any_width(width):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(width, 9).requires_grad_(False), torch.randn(2, 5, width)
    actual = RotatedInt8Linear(layer.weight, layer.bias)(x)
    torch.testing.assert_close(actual, layer(x), atol=0.04, rtol=0)


@needs_int8
def test_int8_does_not_overflow_at_its_extremes():
    x = torch.tensor([[0.0] + [1.0] * 63])
    torch.testing.assert_close(Int8Linear(torch.ones(4, 64), None)(x), torch.full((1, 4), 63.0))


@pytest.mark.parametrize(
    ('options', 'min_iou'),
    [
        pytest.param(dict(precision='int8'), 0.95, marks=needs_int8),
        (dict(precision='bfloat16'), 0.95),
        (dict(precision='float16'), 0.95),
        (dict(precision='float32', grid=18), 0.75),
    ],
)
def test_reduced_precision_or_grid_detects_the_same_boxes(detector, pixels, options, min_iou):
    names = detector.encode_text(['a photo of a hat', 'a photo of a face'])
    actual = OwlViT(NAME, device=torch.device('cpu'), **options).encode_image(pixels)
    exact = detector.encode_image(pixels)
    assert len(actual.boxes) == options.get('grid', 24) ** 2
    best = (patches.boxes[patches.logits(names).argmax(dim=0)] for patches in (actual, exact))
    assert box_iou(*best).diagonal().min() > min_iou


def test_patches_do_not_depend_on_the_batch_index(pixels):
    detector = OwlViT(NAME, 'float32', torch.device('cpu'), grid=4)
    images = [pixels, pixels.flip(2)[:, :300], pixels.flip(1), pixels // 2]
    unbatched = [detector.encode_image(image) for image in images]
    detector.batch_size = 3
    torch.testing.assert_close(detector.encode_images(images), unbatched, atol=1e-3, rtol=1e-3)


def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch):
    monkeypatch.delenv('MMRAHP_PRECISION', raising=False)
    monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: {'avx2': True, 'avx512_f': True})
    for capability, dtype in ((True, torch.int8), (False, torch.float32)):
        monkeypatch.setattr('mmrahp.encoders.precision.has_int8', lambda has=capability: has)
        assert (get_detector_dtype('cpu'), get_compute_dtype('cpu')) == (dtype, torch.float32)
    with pytest.raises(InputError, match='AVX2'):
        get_detector_dtype('cpu', 'int8')
    with pytest.raises(InputError, match='int4'):
        get_compute_dtype('cpu', 'int4')


def test_models_directory_takes_precedence_over_the_hub(tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir(parents=True)
    path = tmp_path / NAME / 'model.safetensors'
    save_file({'weight': torch.ones(9)}, path)
    monkeypatch.setenv('MMRAHP_MODELS', str(tmp_path))
    assert resolve_model_file(NAME, path.name) == path
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match='truncated'):
        resolve_model_file(NAME, path.name)
