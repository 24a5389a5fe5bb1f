"""The GPU's batched and fused computations equal their simple references."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from mmrahp.encoders import crops
from mmrahp.encoders.base import build_encoder
from mmrahp.models.classifiers.dense_search import supports_dense_search
from mmrahp.models.classifiers.scoring import HierarchicalScorer
from tests.test_devices import deformable_check
from tests.test_devices.simulated_cuda import simulate_cuda
from tests.test_models.test_scoring import build_ragged_bank, draw_unit_vectors

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(61, 83, 3), dtype=np.uint8))


@given(st.lists(st.tuples(st.integers(0, 22), st.just(0), st.integers(1, 61)), min_size=1))
def test_resize_squares_equals_pillow(squares):
    actual = crops.resize_squares(pil_to_tensor(NOISE), torch.tensor(squares), 16)
    for pixels, (x, y, side) in zip(actual, squares):
        expected = NOISE.crop((x, y, x + side, y + side)).resize((16, 16), Image.Resampling.BICUBIC)
        # Pillow's fixed-point weights round a few values in the other direction.
        errors = (pixels - pil_to_tensor(expected)).abs()
        assert errors.max() <= 1 and errors.mean() < 0.05


def test_encode_center_squares_keeps_box_order_across_batches(monkeypatch):
    monkeypatch.setattr(crops, 'GPU_BATCH_SIZE', 2)
    first = pil_to_tensor(NOISE)
    images = [first, first[:, :9], 255 - first]
    boxes = torch.tensor([[30, 5, 39, 9], [-7, 0, 4, 11], [30, 5, 39, 9], [79, 57, 99, 99.0]])
    actual = crops.encode_center_squares(
        images, [boxes, boxes[:0], boxes[1:2]], lambda pixels: pixels, 4
    )
    origins = [(0, 32, 5), (0, 0, 4), (0, 32, 5), (0, 79, 57), (2, 0, 4)]
    expected = [images[index][:, y : y + 4, x : x + 4] for index, x, y in origins]
    torch.testing.assert_close(actual, torch.stack(expected).float())


def test_batched_region_features_equal_cpu_features(sample_images):
    images = [pil_to_tensor(Image.open(sample_images / f'{n}.jpg')) for n in ('cat', 'officer')]
    boxes = [torch.tensor([[135, 85, 208, 147]]), torch.tensor([[20.5, 22, 512, 600]])]
    with simulate_cuda():
        expected = build_encoder().encode_region_batch(images, boxes)
        actual = build_encoder(device='cuda').encode_region_batch(images, boxes).cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize('k', [1, 3, None])
@pytest.mark.parametrize('selects_with_relation', [False, True])
def test_dense_search_equals_cpu_search(k, selects_with_relation):
    generator = torch.Generator().manual_seed(0)
    bank = build_ragged_bank(generator, 6, 20, 7)
    bank = replace(bank, regions=bank.regions.half())
    vectors = draw_unit_vectors(generator, 2, 50).half().float()
    scorer = HierarchicalScorer(k)

    def search(vectors, bank):
        relation, selector = vectors
        return scorer.search(relation, relation if selects_with_relation else selector, bank)

    expected = search(vectors, bank)
    with simulate_cuda():
        assert supports_dense_search(bank.to('cuda'))
        actual = [tensor.cpu() for tensor in search(vectors.cuda(), bank.to('cuda'))]
    torch.testing.assert_close(actual, list(expected))


def test_deformable_attention_kernel_equals_grid_sample_in_interpreter():
    pytest.importorskip('triton')
    # Triton reads this variable when it is imported.
    environment = dict(os.environ, TRITON_INTERPRET='1')
    subprocess.run([sys.executable, deformable_check.__file__], env=environment, check=True)
