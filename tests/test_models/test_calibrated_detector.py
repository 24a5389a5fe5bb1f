import io
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine import Config
from mmengine.structures import InstanceData
from PIL import Image
from skimage import data

from mmrahp.encoders.owlvit import Patches
from mmrahp.engine.checkpoint import read_weights_file
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import write_json

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / 'configs/rahp/detectors/owlvit_calibration.py'
TOOL = runpy.run_path(str(ROOT / 'tools/calibrate_detector.py'))
PERSON_BOX, HELMET_BOX = [20, 15, 368, 512], [278, 343, 512, 512]


def run_tool(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, 'argv', ['calibrate_detector.py', *map(str, arguments)])
        TOOL['main']()


@pytest.fixture(scope='module')
def weights_path(tmp_path_factory):
    """Run the tool on one image, which is both the COCO and the VRD dataset."""
    directory = tmp_path_factory.mktemp('calibration')
    (directory / 'images').mkdir()
    Image.fromarray(data.astronaut()).save(directory / 'images/a.png')
    names = ['person', 'helmet', 'horse']
    annotations = [
        dict(id=index, image_id=1, category_id=index, bbox=[x1, y1, x2 - x1, y2 - y1])
        for index, (x1, y1, x2, y2) in enumerate([PERSON_BOX, HELMET_BOX])
    ]
    images = [dict(id=1, file_name='images/a.png', width=512, height=512)]
    categories = [dict(id=index, name=name) for index, name in enumerate(names)]
    coco = dict(images=images, categories=categories, annotations=annotations)
    write_json(directory / 'coco.json', coco)
    person, helmet = (
        dict(category=index, bbox=[y1, y2, x1, x2])
        for index, (x1, y1, x2, y2) in enumerate([PERSON_BOX, HELMET_BOX])
    )
    write_json(
        directory / 'vrd.json', {'a.png': [dict(subject=person, predicate=0, object=helmet)]}
    )
    write_json(directory / 'objects.json', names)
    write_json(directory / 'predicates.json', ['hold'])
    (directory / 'only.txt').write_text('a.png\n')
    (directory / 'config.py').write_text(f'_base_ = {str(CONFIG)!r}\nfit = dict(step_count=200)\n')
    path = directory / 'weights.safetensors'
    run_tool(
        *(directory / 'coco.json', directory / 'vrd.json', '--out', path),
        *('--only', directory / 'only.txt', '--config', directory / 'config.py'),
    )
    return path


@pytest.fixture(scope='module')
def detector(weights_path):
    # The model offers its own vocabulary, which must not replace `trained_objects`.
    cfg = dict(Config.fromfile(CONFIG).detector, cache_patches=True)
    detector = DETECTORS.build_with(cfg, vocabulary=Vocabulary(['unicorn'], ()))
    detector.load_state_dict(safetensors.torch.load_file(weights_path))
    return detector.eval()


@pytest.fixture(scope='module')
def patches(detector):
    return detector.extract_features([torch.from_numpy(data.astronaut()).permute(2, 0, 1)])[0]


def compile_names(detector, names):
    return detector.compile_vocabulary(Vocabulary(names, ()), 'sgdet')


def test_tool_copies_correction_and_adds_few_weights(weights_path):
    expected = read_weights_file('owlvit_vrd')['state_dict']['detector.adapter.correction_weight']
    weights = safetensors.torch.load_file(weights_path)
    assert torch.equal(weights.pop('adapter.correction_weight'), expected.float())
    assert sum(weight.nbytes for weight in weights.values()) < 300_000


def test_tool_does_not_overwrite_foreign_file(tmp_path):
    path = tmp_path / 'weights.safetensors'
    path.write_text('another file')
    with pytest.raises(InputError, match='add --overwrite'):
        run_tool('coco.json', 'vrd.json', '--out', path)


def test_assign_targets_ignores_duplicates_and_unknown_labels():
    ious = torch.tensor([[0.4, 0.0], [0.6, 0.0], [0.9, 0.0], [0.0, 0.7]]).expand(2, 4, 2)
    labels = torch.tensor([[1.0, 0.0], [0.0, -1.0]])
    assert TOOL['assign_targets'](ious, labels).tolist() == [[0, 1, -1, 0], [0, 0, 0, -1]]


@pytest.mark.parametrize('name', ['person', 'woman', 'helmet', 'astronaut'])
def test_logits_do_not_depend_on_other_names(detector, patches, name):
    expected = detector.adapter(patches, compile_names(detector, [name]))[:, 0]
    for other_names in (['man'], ['human', 'spacesuit', 'hat', 'zebra']):
        logits = detector.adapter(patches, compile_names(detector, [*other_names, name]))
        torch.testing.assert_close(logits[:, -1].sigmoid(), expected.sigmoid(), atol=1e-3, rtol=0)


def test_sgdet_finds_fitted_boxes_and_no_absent_name(detector, patches):
    names = ['person', 'human', 'helmet', 'horse']
    sample = SceneGraphSample(metainfo=dict(img_shape=(512, 512)))
    objects = detector.detect(patches, compile_names(detector, names), sample, 'sgdet').objects
    objects = objects[objects.scores > 0.5]
    assert sorted(objects.labels.tolist()) == [0, 1, 2]
    expected = torch.tensor([PERSON_BOX, PERSON_BOX, HELMET_BOX], dtype=torch.float32)
    torch.testing.assert_close(objects.bboxes, expected[objects.labels], atol=40, rtol=0)


def test_sgcls_labels_given_boxes(detector, patches):
    sample = SceneGraphSample(metainfo=dict(img_shape=(512, 512)))
    boxes = torch.tensor([PERSON_BOX, HELMET_BOX], dtype=torch.float32)
    sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.zeros(2, dtype=torch.long))
    queries = compile_names(detector, ['horse', 'helmet', 'person'])
    assert detector.detect(patches, queries, sample, 'sgcls').objects.labels.tolist() == [2, 1]


def test_initial_logit_weight_interpolates_logits(detector, patches, monkeypatch):
    queries = compile_names(detector, ['woman'])
    initial_logits, [indices], _ = detector.adapter.compute_candidates(patches, queries)
    expected = 0.75 * detector.adapter(patches, queries) + 0.25 * initial_logits.T
    monkeypatch.setattr(detector.adapter, 'initial_logit_weight', 0.25)
    torch.testing.assert_close(detector.adapter(patches, queries)[indices], expected[indices])


def test_weights_are_frozen(detector, patches):
    assert not any(weight.requires_grad for weight in detector.parameters())
    assert detector.compute_losses([patches], [SceneGraphSample()]) == {}


def test_constructor_rejects_empty_trained_objects():
    with pytest.raises(ValueError, match='trained_objects needs at least 2 names'):
        DETECTORS.build(dict(type='CalibratedOwlViTDetector', trained_objects=[]))


@pytest.mark.filterwarnings('ignore')
def test_onnx_matches_pytorch_on_another_input(detector, patches):
    onnxruntime = pytest.importorskip('onnxruntime')
    queries = compile_names(detector, ['person', 'woman', 'helmet'])

    class DetectObjects(torch.nn.Module):
        def forward(self, *tensors):
            objects = detector.detect_objects(Patches(*tensors), queries, torch.ones(4))
            return objects.bboxes, objects.labels, objects.scores

    module, file = DetectObjects(), io.BytesIO()
    example = tuple(tensor.roll(index, 0) for index, tensor in enumerate(patches))
    torch.onnx.export(
        module, example, file, dynamo=False, opset_version=18, input_names=Patches._fields
    )
    inputs = {name: tensor.numpy() for name, tensor in patches._asdict().items()}
    outputs = onnxruntime.InferenceSession(file.getvalue()).run(None, inputs)
    for output, expected in zip(outputs, module(*patches), strict=True):
        np.testing.assert_allclose(output[:3], expected[:3], atol=1e-3)
