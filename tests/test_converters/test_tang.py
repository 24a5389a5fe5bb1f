import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from torchvision.ops import roi_align

from mmrahp.engine.checkpoint import load_model, read_weights_file
from mmrahp.engine.converters.tang import convert_checkpoint
from mmrahp.models.detectors.mmdetection.inclusive_boxes import InclusiveBoxCoder
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.utils.errors import InputError
from tests.test_converters import releases
from tools.model_converters import tang_faster_rcnn

OPTIONS = {f'model.detector.{key}': value for key, value in releases.TANG_OPTIONS.items()}


@pytest.fixture(scope='module')
def model(tang_checkpoint):
    return load_model(tang_checkpoint).requires_grad_(False)


def compute_pyramid(weights, image):
    """The four FPN maps of an RGB image [3, H, W], by the original's definitions."""

    def convolve(x, name, **options):
        return F.conv2d(x, weights[f'{name}.weight'], weights.get(f'{name}.bias'), **options)

    def convolve_and_normalize(x, name, norm_name, **options):
        suffixes = 'weight', 'bias', 'running_mean', 'running_var'
        scale, bias, mean, variance = (weights[f'{norm_name}.{k}'][:, None, None] for k in suffixes)
        return (convolve(x, name, **options) - mean) / variance.sqrt() * scale + bias

    x = image.flip(0) - torch.tensor([102.9801, 115.9465, 122.7717])[:, None, None]
    x = F.pad(x, (0, -x.shape[2] % 32, 0, -x.shape[1] % 32))[None]
    stem = 'backbone.body.stem'
    x = convolve_and_normalize(x, f'{stem}.conv1', f'{stem}.bn1', stride=2, padding=3)
    x, stages = F.max_pool2d(x.relu(), 3, 2, 1), {}
    for stage, index, _, _ in releases.list_blocks():
        block, stride = f'backbone.body.layer{stage + 1}.{index}', 2 if stage and not index else 1
        y = convolve_and_normalize(x, f'{block}.conv1', f'{block}.bn1').relu()
        grouped = dict(stride=stride, padding=1, groups=2)
        y = convolve_and_normalize(y, f'{block}.conv2', f'{block}.bn2', **grouped).relu()
        y = convolve_and_normalize(y, f'{block}.conv3', f'{block}.bn3')
        if not index:
            names = f'{block}.downsample.0', f'{block}.downsample.1'
            x = convolve_and_normalize(x, *names, stride=stride)
        stages[stage + 1] = x = (x + y).relu()
    maps, upsampled = [], 0
    for level in (4, 3, 2, 1):
        inner = convolve(stages[level], f'backbone.fpn.fpn_inner{level}') + upsampled
        maps.insert(0, convolve(inner, f'backbone.fpn.fpn_layer{level}', padding=1))
        upsampled = F.interpolate(inner, scale_factor=2)
    return maps


def test_converted_features_and_logits_equal_the_originals(model):
    weights = releases.build_tang_weights()
    image = torch.randint(256, (3, 120, 150), generator=torch.Generator().manual_seed(0))
    sample = SceneGraphSample(metainfo=dict(img_shape=(120, 150)))
    maps, expected_maps = model([image], [sample], 'tensor'), compute_pyramid(weights, image)
    torch.testing.assert_close(list(maps[:4]), expected_maps, rtol=1e-4, atol=1e-3)

    # Counted inclusively, this box is 112 pixels wide, the minimum for the second level.
    box = torch.tensor([[4.0, 2, 115, 113]])
    x = roi_align(expected_maps[1], [box], 7, 1 / 8, 2, aligned=False).flatten(1)

    def apply_layer(x, name):
        return F.linear(x, *(weights[f'roi_heads.box.{name}.{k}'] for k in ('weight', 'bias')))

    x = apply_layer(apply_layer(x, 'feature_extractor.fc6').relu(), 'feature_extractor.fc7').relu()
    [logits] = apply_layer(x, 'predictor.cls_score')
    [actual] = model.detector.classify_boxes(maps, [box], [sample])
    torch.testing.assert_close(actual.logits[0], logits[[*range(1, 151), 0]], rtol=1e-4, atol=1e-3)
    deltas = apply_layer(x, 'predictor.bbox_pred').view(151, 4)[1:] / torch.tensor([10, 10, 5, 5])
    expected_boxes = InclusiveBoxCoder().decode(box.expand(150, 4), deltas, (120, 150))
    torch.testing.assert_close(actual.class_bboxes[0], expected_boxes, rtol=0, atol=1e-2)
    assert model.vocabulary.objects[::149] == ('airplane', 'zebra')


def test_converted_anchors_equal_stored_anchors(model):
    weights = releases.build_tang_weights()
    expected = [weights[f'rpn.anchor_generator.cell_anchors.{level}'] for level in range(5)]
    torch.testing.assert_close(model.detector.rpn_head.prior_generator.base_anchors, expected)


def test_nms_counts_widths_inclusively(model):
    # Their IoU is 2/6 inclusively and 1/5 otherwise; the threshold is 0.3.
    boxes = torch.tensor([[[0.0, 0, 3, 9]], [[2, 0, 5, 9]]])
    candidates = InstanceData(logits=torch.tensor([[2.0, 0], [1, 0]]), class_bboxes=boxes)
    assert model.detector._apply_nms(candidates).bboxes.tolist() == [[0, 0, 3, 9]]


def test_decode_doubles_a_width_and_clips_to_the_last_pixel():
    boxes = torch.tensor([[10.0, 10, 19, 19]])
    deltas = torch.tensor([[0, 0.5, math.log(2), 0]])
    actual = InclusiveBoxCoder().decode(boxes, deltas, (22, 100))
    torch.testing.assert_close(actual, torch.tensor([[5.0, 15, 24, 21]]))


@given(st.lists(st.floats(0, 50), min_size=8, max_size=8))
def test_decode_inverts_encode(values):
    corners, sizes = torch.tensor(values, dtype=torch.float64).view(2, 2, 2)
    source, target = torch.cat([corners, corners + sizes], dim=1).split(1)
    coder = InclusiveBoxCoder()
    actual = coder.decode(source, coder.encode(source, target))
    torch.testing.assert_close(actual, target, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    'changes, message',
    [
        ({'roi_heads.relation.fc.bias': torch.ones(1)}, r'1 unexpected \(roi_heads.relation.fc'),
        ({'rpn.head.conv.bias': None}, r'1 missing \(detector.rpn_head.rpn_conv.bias'),
        ({'rpn.head.conv.bias': torch.ones(9)}, r'1 of another shape \(rpn.head.conv.bias'),
        ({'rpn.head.conv.bias': torch.full([8], math.nan)}, 'conv.bias is not a tensor of finite'),
        ({'backbone.body.stem.bn1.running_var': torch.zeros(4)}, 'running_var is not positive'),
        ({'roi_heads.box.predictor.cls_score.weight': None}, 'not a checkpoint that tang'),
        ({'roi_heads.box.predictor.cls_score.weight': torch.ones(4, 16)}, '3 object classes; give'),
    ],
)
def test_convert_rejects_incompatible_weights(tmp_path, changes, message):
    weights = {
        k: w for k, w in {**releases.build_tang_weights(), **changes}.items() if w is not None
    }
    torch.save(dict(model=weights), tmp_path / 'a.pth')
    with pytest.raises(InputError, match=message):
        convert_checkpoint(tmp_path / 'a.pth', OPTIONS)


def test_command_takes_class_names_and_float16_and_protects_files(tmp_path):
    weights = releases.build_tang_weights(class_count=2)
    weights['backbone.body.stem.bn1.bias'] = torch.ones(4).half()
    source, output = tmp_path / 'a.pth', tmp_path / 'b.safetensors'
    torch.save(dict(model=weights), source)
    options = ['--objects', 'cat,hot dog', *releases.format_options(releases.TANG_OPTIONS)]
    with pytest.raises(InputError, match='never overwritten'):
        tang_faster_rcnn.main([str(source), str(source), '--overwrite', *options])
    tang_faster_rcnn.main([str(source), str(output), *options])
    saved = read_weights_file(output)
    assert saved['vocabulary']['objects'] == ['cat', 'hot dog']
    torch.testing.assert_close(saved['state_dict']['detector.backbone.bn1.bias'], torch.ones(4))
    with pytest.raises(InputError, match='already an mmrahp checkpoint'):
        convert_checkpoint(output, OPTIONS)


def test_read_weights_file_with_unconverted_file_names_converter(tang_checkpoint):
    with pytest.raises(InputError, match='tools/model_converters/tang_faster_rcnn.py .*final.pth'):
        read_weights_file(tang_checkpoint.parents[2] / 'model_final.pth')
