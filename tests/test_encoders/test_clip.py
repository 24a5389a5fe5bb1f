import subprocess
import sys

import pytest
import torch
from torch import nn
from torchvision.io import decode_image

from mmrahp.encoders.base import EncoderModule, build_encoder
from mmrahp.encoders.clip import CLIP
from mmrahp.encoders.int8 import has_int8
from mmrahp.encoders.region_cache import encode_cached_regions
from mmrahp.utils.errors import InputError


def test_embed_dim_and_cached_texts_do_not_import_open_clip():
    expected = build_encoder().encode_text(['a cat'])
    code = (
        'import sys; from mmrahp.encoders.base import build_encoder; clip = build_encoder();'
        'print(clip.embed_dim, clip.encode_text(["a cat"]).tolist(), "open_clip" in sys.modules)'
    )
    output = subprocess.check_output([sys.executable, '-c', code], text=True)
    assert output == f'{expected.shape[1]} {expected.tolist()} False\n'
    assert build_encoder().encode_text([]).shape == (0, expected.shape[1])


@pytest.mark.parametrize('name', ['ViT-Z', '../model_configs/RN50'])
def test_unknown_name_is_rejected(name):
    with pytest.raises(InputError, match='no model named'):
        CLIP(torch.device('cpu'), name).encode_text([])


@pytest.mark.skipif(not has_int8(), reason='needs an x86 CPU with AVX2')
def test_int8_regions_are_close_to_float32_and_cached_separately(
    sample_images, tmp_path, monkeypatch
):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))
    image = decode_image(sample_images / 'officer.jpg')
    boxes = torch.tensor([[0, 0, 512, 600], [150, 100, 380, 330], [0, 0, 150, 300.0]])
    monkeypatch.setenv('MMRAHP_PRECISION', 'float32')
    expected = encode_cached_regions(build_encoder(), image, boxes)
    monkeypatch.setenv('MMRAHP_PRECISION', 'int8')
    actual = encode_cached_regions(build_encoder(), image, boxes)
    assert (actual * expected).sum(dim=1).min() > 0.98
    assert (actual - expected).abs().max() > 1e-3


def test_encoder_follows_the_device_of_the_enclosing_model():
    module = EncoderModule()
    module.encoder = build_encoder()
    model = nn.Sequential(module).half()
    assert module.encoder is build_encoder()
    model.to('meta')
    assert (module.encoder.device.type, build_encoder().device.type) == ('meta', 'cpu')
