"""`SceneGraphInferencer(detector=...)`: real OWL-ViT and DETR, and tiny random other models."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchvision.ops import box_iou

from mmrahp import SceneGraphInferencer
from mmrahp.apis.model_names import compute_detector_identity
from mmrahp.models.detectors.huggingface import load_detector
from mmrahp.structures.photos import load_image
from mmrahp.utils.errors import InputError
from tests.test_models import tiny_detectors

CPU = torch.device('cpu')
NAMES = ['person', 'cup', 'plate']
CUP, SPOON = [171, 17, 411, 308], [324, 66, 425, 327]


@pytest.fixture(scope='module')
def get_directory(tmp_path_factory):
    return cache(lambda name: tiny_detectors.write_detector(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope='module')
def image(sample_images):
    return load_image(sample_images / 'coffee.jpg')


def detect(detector, image, names):
    return detector.detect(detector.extract_features(image), names, image.size)


def get_raw_score(item, threshold):
    odds = item.score / (1 - item.score) * threshold / (1 - threshold)
    return odds / (1 + odds)


def assert_is_detected(objects, label, box, image, threshold, score):
    expected = box.clamp(min=0).minimum(torch.tensor(image.size * 2)).tolist()
    [item] = [o for o in objects if o.label == label and o.box == pytest.approx(expected, abs=0.01)]
    assert get_raw_score(item, threshold) == pytest.approx(float(score), abs=1e-4)


@pytest.mark.parametrize('name', ['google/owlvit-base-patch32', 'facebook/detr-resnet-50'])
def test_real_detector_gives_the_objects_of_a_graph(name, image):
    inferencer = SceneGraphInferencer(detector=name)
    inferencer.model.detector.extract_features = None  # The model's own detector must not run.
    scene = inferencer.look(image)
    graph = inferencer.describe(scene, 'Cup, spoon, dog', 'on, next to', top=2)
    boxes = {item.label: item.box for item in graph.objects[::-1] if item.score > 0.5}
    assert boxes.keys() == {'Cup', 'spoon'}
    overlaps = box_iou(torch.tensor([boxes['Cup'], boxes['spoon']]), torch.tensor([CUP, SPOON]))
    assert overlaps.diagonal().min() > 0.5
    assert len(graph.relations) == 2 and inferencer.explain(scene, graph, 0)
    for r in graph.relations:
        factor = graph.objects[r.subject].score * graph.objects[r.object].score
        assert r.score == pytest.approx(factor * r.predicate_score, rel=2e-3)
    if 'detr' in name:
        assert (
            len(inferencer.vocabulary.objects) >= 80 and 'N/A' not in inferencer.vocabulary.objects
        )


@pytest.mark.parametrize('name', tiny_detectors.BUILDERS)
def test_tiny_detector_gives_valid_graph(name, get_directory, image, capfd):
    directory = get_directory(name)
    capfd.readouterr()
    inferencer = SceneGraphInferencer(detector=directory)
    assert capfd.readouterr().err == ''
    # Features for PredCls defer the detector's.
    [scene] = inferencer.extract_features([image], 'predcls')
    graph = inferencer.describe(scene, NAMES, 'on', top=1000)
    expected = detect(inferencer.detector, image, NAMES)
    assert 2 <= len(expected) <= 30 and len(graph.relations) == len(expected) * (len(expected) - 1)
    assert [(item.label, item.box) for item in graph.objects] == [
        (item.label, pytest.approx(item.box, abs=0.06)) for item in expected
    ]


def test_owlv2_equals_transformers_on_a_padded_image(get_directory, image):
    detector, names = load_detector(str(get_directory('owlv2')), CPU), ['cup', 'dinner plate']
    prompts = [[f'a photo of a {name}' for name in names]]
    outputs = detector.model(**detector.processor(image, prompts, return_tensors='pt'))
    [result] = detector.post_process(outputs, 0, [image.size[::-1]])
    best = result['scores'].masked_fill(result['boxes'][:, 1] >= image.height, 0).argmax()
    label, box, score = (result[key][best] for key in ('labels', 'boxes', 'scores'))
    assert_is_detected(detect(detector, image, names), names[label], box, image, 0.1, score)


def test_grounding_dino_scores_each_name_in_its_own_caption(get_directory, image):
    detector = load_detector(str(get_directory('grounding_dino')), CPU)
    # The first three names fill a caption of 12 tokens.
    names = ['dining table', 'tennis ball', 'red cup holder', 'St. Bernard', 'cat']
    objects = detect(detector, image, names)
    inputs = detector.processor(image, [['st bernard', 'cat']], return_tensors='pt')
    outputs = detector.model(**inputs)
    [result] = detector.post_process(outputs, inputs.input_ids, 0, 0, [image.size[::-1]])
    score, best = outputs.logits[0, :, 1:3].sigmoid().mean(dim=1).max(dim=0)
    assert_is_detected(objects, 'St. Bernard', result['boxes'][best], image, 0.25, score)
    assert {item.label for item in objects} & set(names[:3])


@pytest.mark.parametrize(
    'name, label, cause',
    [
        ('yolos', 'mug', "no class 'mug'; its classes are person, Cup, plate$"),
        ('owlv2', 'big ' * 11 + 'cup', 'token limit is 16'),
        ('grounding_dino', 'big ' * 10 + 'cup', 'cannot read the name'),
        ('grounding_dino', '\N{HOT BEVERAGE}', 'cannot read the name'),
    ],
)
def test_unusable_name_is_rejected(name, label, cause, get_directory, image):
    with pytest.raises(InputError, match=cause):
        detect(load_detector(str(get_directory(name)), CPU), image, ['cup', label])


@pytest.fixture
def directory(get_directory, tmp_path):
    return shutil.copytree(get_directory('yolos'), tmp_path / 'detector')


def update_config(directory, **values):
    path = directory / 'config.json'
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_repository_code_is_never_run(directory, tmp_path, monkeypatch):
    monkeypatch.setattr('builtins.input', lambda *_: 'y')
    (directory / 'custom.py').write_text(f'open({str(tmp_path / "ran")!r}, "w")')
    auto_map = dict(AutoConfig='custom.Config', AutoModelForObjectDetection='custom.Model')
    update_config(directory, auto_map=auto_map, attn_implementation='organization/kernel')
    assert load_detector(str(directory), CPU).model.config._attn_implementation == 'sdpa'
    update_config(directory, model_type='custom')
    with pytest.raises(InputError, match='custom code'):
        load_detector(str(directory), CPU)
    assert not (tmp_path / 'ran').exists()


def test_invalid_directory_is_rejected_and_changes_identity(directory):
    identity, path = compute_detector_identity(str(directory)), directory / 'model.safetensors'
    save_file({k: w for k, w in load_file(path).items() if 'bbox' not in k}, path)
    assert compute_detector_identity(str(directory)) != identity
    with pytest.raises(InputError, match='lacks 6 weights'):
        load_detector(str(directory), CPU)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match='cannot be loaded as a detector'):
        load_detector(str(directory), CPU)
    update_config(directory, model_type='vit', image_size=128)
    with pytest.raises(InputError, match='a vit model is not an object detector'):
        load_detector(str(directory), CPU)
    (directory / 'config.json').unlink()
    with pytest.raises(InputError, match='needs a config.json'):
        load_detector(str(directory), CPU)
