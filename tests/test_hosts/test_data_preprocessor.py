"""``model.data_preprocessor`` determines the tensor that each host's backbone receives."""

import pytest
import torch
import torch.nn.functional as F

from mmrahp.engine.checkpoint import load_model, to_plain
from mmrahp.utils.errors import InputError
from tests.test_hosts.tiny import HOSTS, build_model, load_tiny_host_config, load_training_batch

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
#: Version 1's defaults of ``detector.input_normalization``.
VERSION_1_DEFAULTS = dict(
    pe_net=dict(IMAGENET, bgr=False, size_divisor=32),
    sgtr=dict(IMAGENET, bgr=False, size_divisor=1),
    vs3=dict(IMAGENET, bgr=True, size_divisor=32),
    ovsgtr=dict(IMAGENET, bgr=False, size_divisor=1),
)


def normalize_image(image, mean, std, bgr, size_divisor):
    """Version 1's formula: ``mean`` and ``std`` are in RGB order, whatever the output's order."""
    pixels = (image - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    padding = (0, -image.shape[2] % size_divisor, 0, -image.shape[1] % size_divisor)
    return F.pad(pixels.flip(0) if bgr else pixels, padding)[None]


def assert_backbone_input(model, cfg, **normalization):
    """Check the backbone's input in a training step and in a test step."""
    cfg.train_dataloader.dataset.pipeline[1].size = (90, 70)
    inputs, samples = load_training_batch(cfg, 1)
    actual = []
    model.detector.backbone.register_forward_pre_hook(lambda _, args: actual.append(args[0]))
    data = dict(inputs=inputs, data_samples=samples)
    with torch.no_grad():
        model.train()(**model.data_preprocessor(data, True), mode='loss')
        model.eval().test_step(data)
    torch.testing.assert_close(actual, [normalize_image(inputs[0], **normalization)] * 2)


@pytest.mark.parametrize('host', HOSTS)
def test_data_preprocessor_arguments_change_backbone_input(host, image_dataset, tmp_path):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, classifier='native')
    cfg.model.data_preprocessor = dict(
        mean=[30, 20, 10], std=[8, 4, 2], rgb_to_bgr=True, pad_size_divisor=16
    )
    expected = dict(mean=[10, 20, 30], std=[2, 4, 8], bgr=True, size_divisor=16)
    assert_backbone_input(build_model(cfg), cfg, **expected)


@pytest.mark.parametrize(
    'normalization',
    [{}, dict(mean=[10, 20, 30]), dict(std=[2, 4, 8], bgr=True, size_divisor=16), dict(bgr=False)],
)
@pytest.mark.parametrize('host', HOSTS)
def test_version_1_input_normalization_migrates_to_equal_tensors(
    host, normalization, image_dataset, tmp_path
):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, classifier='native')
    model = build_model(cfg)
    if normalization:
        cfg.model.detector.input_normalization = normalization
    checkpoint = dict(
        format_version=1,
        config=dict(model=cfg.model),
        vocabulary=model.vocabulary.to_dict(),
        state_dict=model.state_dict(),
    )
    torch.save(to_plain(checkpoint), tmp_path / 'model.pth')
    model = load_model(tmp_path / 'model.pth')
    assert_backbone_input(model, cfg, **VERSION_1_DEFAULTS[host] | normalization)


def test_data_preprocessor_that_normalizes_eagerly_raises(image_dataset, tmp_path):
    cfg = load_tiny_host_config('pe_net', image_dataset, tmp_path, classifier='native')
    cfg.model.data_preprocessor = dict(type='ImgDataPreprocessor')
    with pytest.raises(InputError, match='use DetectorDataPreprocessor'):
        build_model(cfg)
