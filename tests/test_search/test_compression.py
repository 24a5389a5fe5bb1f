import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from mmrahp.apis.search import compression
from mmrahp.encoders.owlvit import Patches
from mmrahp.models.generators.region import RegionFeatures

CPU = torch.device('cpu')


def build_features(scale):
    """Gaussian values, which are the least compressible."""
    embeddings = F.normalize(torch.randn(576, 512), dim=1)
    shift, logit_scale = torch.randn(576, 1) / 10, 5 + 20 * torch.rand(576, 1)
    patches = Patches(torch.randn(576, 768), torch.rand(576, 4), embeddings, shift, logit_scale)
    return RegionFeatures(scale * (torch.randn(196, 768) + torch.randn(768)), patches)


@settings(max_examples=5)
@given(st.integers(0, 1000), st.floats(0.01, 100))
def test_round_trip_keeps_tokens_and_logits_within_size_limit(seed, scale):
    torch.manual_seed(seed)
    features, objectness = build_features(scale), torch.rand(576)
    data = compression.compress_features(features, objectness)
    actual = compression.decompress_features(data, CPU)
    assert len(data) < 250_000
    assert (actual.tokens - features.tokens).abs().max() < scale / compression.ENCODER_TOKEN_STEPS

    names = F.normalize(torch.randn(7, 512), dim=1)
    logits, expected = actual.detector.logits(names), features.detector.logits(names)
    kept = objectness.topk(compression.KEPT_PATCH_COUNT).indices
    assert torch.equal(actual.detector.boxes[: len(kept)], features.detector.boxes[kept])
    torch.testing.assert_close(logits[: len(kept)], expected[kept], atol=0.15, rtol=0)
    torch.testing.assert_close(logits.mean(dim=0), expected.mean(dim=0), atol=0.01, rtol=0)


@pytest.mark.parametrize('corrupt', [lambda d: d[:9000], lambda d: d[:9000] + b'00' + d[9002:]])
def test_decompress_corrupt_data_raises(corrupt):
    torch.manual_seed(0)
    data = compression.compress_features(build_features(1), torch.rand(576))
    with pytest.raises(ValueError):
        compression.decompress_features(corrupt(data), CPU)
