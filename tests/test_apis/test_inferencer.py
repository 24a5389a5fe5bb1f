import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from mmrahp import InputError, SceneGraphInferencer, SceneObject
from mmrahp.evaluation.files import evaluate_files
from mmrahp.models.generators.training_free import TrainingFree
from mmrahp.prompts.bank_file import BankContent
from mmrahp.structures.jsonl import read_graphs, write_graphs

IMAGE_PATH = get_sample_data('grace_hopper.jpg', asfileobj=False)
BOXES = [
    SceneObject('Wo\u200bman', (0, 20, 512, 600)),
    SceneObject('navy_cap', (140, 20, 380, 180)),
]


@pytest.fixture(scope='module')
def scene(inferencer):
    return inferencer.look(IMAGE_PATH)


def test_fast_model_uses_fewer_patches_and_no_cache(inferencer, monkeypatch):
    monkeypatch.setattr('mmrahp.models.detectors.owlvit.cached_patches', lambda *_: 1 / 0)
    fast = SceneGraphInferencer('fast')
    scene = fast.look(IMAGE_PATH)
    assert (len(scene.features.boxes), len(inferencer.look(IMAGE_PATH).features.boxes)) == (
        324,
        576,
    )
    assert ('person', 'wear', 'hat') in fast.describe(scene).triplets()


def test_describe_default_graph_has_expected_triplet(inferencer, scene):
    graph = inferencer.describe(scene)
    assert ('person', 'wear', 'glasses') in graph.triplets() and len(graph.relations) <= 15
    assert len({frozenset((r.subject, r.object)) for r in graph.relations}) == len(graph.relations)
    for relation in graph.relations:
        endpoint_scores = (
            graph.objects[relation.subject].score * graph.objects[relation.object].score
        )
        assert relation.score == pytest.approx(endpoint_scores * relation.predicate_score, rel=2e-3)


def test_call_path_image_and_array_give_equal_graphs(inferencer):
    image = Image.open(IMAGE_PATH)
    graphs = inferencer([IMAGE_PATH, image, np.array(image)])
    assert graphs[0].image == IMAGE_PATH
    assert replace(graphs[0], image=None) == graphs[1] == graphs[2]


def test_describe_custom_vocabulary_marks_novel_predicates(inferencer, scene):
    graph = inferencer.describe(
        scene, 'Woman, Eyeglasses', 'Wearing, worn by', top=1000, predicates_per_pair=2
    )
    assert graph.triplets()[0] == ('Woman', 'Wearing', 'Eyeglasses')
    assert {(r.predicate, r.novel) for r in graph.relations} == {
        ('Wearing', False),
        ('worn by', True),
    }


def test_describe_input_boxes_are_returned_unchanged(inferencer, scene):
    first = inferencer.describe(scene, boxes=BOXES, top=5)
    assert first.objects == BOXES and first.triplets()[0] == (BOXES[0].label, 'wear', 'navy_cap')
    assert len(first.relations) == 2
    inferencer.describe(scene, 'dog', 'chasing')
    assert inferencer.describe(scene, boxes=BOXES, top=5) == first


@pytest.mark.parametrize('count', [0, 1])
def test_describe_too_few_boxes_give_empty_graph(inferencer, scene, count):
    graph = inferencer.describe(scene, boxes=BOXES[:count])
    assert graph.objects == BOXES[:count] and graph.relations == []


@pytest.mark.parametrize('content', ['white', 'black', 'blue', 'noise'])
def test_call_blank_image_has_no_relations(inferencer, content):
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), dtype=np.uint8)
    image = noise if content == 'noise' else Image.new('RGB', (400, 300), content)
    assert inferencer(image).relations == []


@pytest.mark.parametrize(
    'arguments, cause',
    [
        (dict(top=0), 'top must be'),
        (dict(threshold=float('nan')), 'threshold must be'),
        (dict(boxes=BOXES * 151), '302 boxes'),
        (dict(boxes=[SceneObject('cap', (9, 9, 1, 1))]), r'object 0 \(cap\)'),
    ],
)
def test_describe_invalid_argument_is_named(inferencer, scene, arguments, cause):
    with pytest.raises(InputError, match=cause):
        inferencer.describe(scene, **arguments)


def test_bank_file_is_scored_and_explained(tmp_path, scene):
    texts = ['a cap on top of her head', 'a brim above her eyes']
    groups = {'human': ['woman'], 'headwear': ['cap']}
    descriptions = {('human', 'sporting', 'headwear'): texts}
    BankContent(groups, ['sporting'], descriptions, {}).write(tmp_path / 'bank.json')
    with torch.inference_mode():
        inferencer = SceneGraphInferencer('owlvit_vrd', bank=tmp_path / 'bank.json')
    graph = inferencer.describe(scene, top=100)
    index = graph.triplets().index(('woman', 'sporting', 'cap'))
    assert {text for text, _ in inferencer.explain(scene, graph, index)} == set(texts)
    assert {text for text, _ in inferencer.explain(scene, replace(graph), index)} == set(texts)


def test_describe_vrd_images_reach_minimum_recall(inferencer, shared_data, tmp_path):
    ground_truth = list(itertools.islice(read_graphs(shared_data / 'vrd' / 'val.jsonl'), 40))
    predcls_graphs, actual = [], []
    for graph in ground_truth:
        scene = inferencer.look(graph.image)
        predcls_graphs.append(inferencer.describe(scene, top=100, boxes=graph.objects))
        actual.append(inferencer.describe(scene, shared_data / 'vrd' / 'objects.json', top=100))
    write_graphs(tmp_path / 'truth.jsonl', ground_truth)
    for graphs, min_recall in ((predcls_graphs, 52), (actual, 22)):
        write_graphs(tmp_path / 'predicted.jsonl', graphs)
        report = evaluate_files(tmp_path / 'truth.jsonl', tmp_path / 'predicted.jsonl')
        assert report.metrics['R@50'] > min_recall


def test_call_needs_no_opencv_or_mmdetection():
    script = (
        'import sys; sys.modules.update(cv2=None, mmcv=None, mmdet=None); import mmrahp; '
        f'print(mmrahp.SceneGraphInferencer()({IMAGE_PATH!r}, "person, hat", "wear").triplets())'
    )
    result = subprocess.run([sys.executable, '-c', script], capture_output=True, text=True)
    assert "('person', 'wear', 'hat')" in result.stdout, result.stderr


def test_describe_novel_object_is_detected(inferencer, scene):
    graph = inferencer.describe(scene, 'person, flag')
    assert any({subject, target} == {'person', 'flag'} for subject, _, target in graph.triplets())


def test_describe_predicates_per_pair_equals_filtered_full_ranking(inferencer, scene):
    boxes = [*BOXES, SceneObject('glasses', (180, 170, 350, 220))]
    full_graph = inferencer.describe(scene, boxes=boxes, top=9999, predicates_per_pair=9999)
    assert len(full_graph.relations) == 6 * len(inferencer.vocabulary.predicates)
    expected = []
    for relation in full_graph.relations:
        if sum((r.subject, r.object) == (relation.subject, relation.object) for r in expected) < 2:
            expected.append(relation)
    graph = inferencer.describe(scene, boxes=boxes, top=11, predicates_per_pair=2)
    assert graph.relations == expected[:11]
    default = inferencer.describe(scene, boxes=BOXES, threshold=0, predicates_per_pair=3)
    assert [(r.subject, r.object) for r in default.relations] == [(0, 1)] * 3


@pytest.mark.parametrize('first_label', ['', 'admiral'])
def test_describe_unlabeled_boxes_are_classified(inferencer, scene, first_label):
    boxes = [replace(BOXES[0], label=first_label), replace(BOXES[1], label='')]
    graph = inferencer.describe(scene, 'dog, hat, person', 'wear, eat', top=1, boxes=boxes)
    assert graph.triplets() == [(first_label or 'person', 'wear', 'hat')]
    assert [item.box for item in graph.objects] == [item.box for item in BOXES]
    assert [item.score is None for item in graph.objects] == [bool(first_label), False]


def test_describe_unsupported_task_is_named(inferencer, scene, monkeypatch):
    monkeypatch.setattr(inferencer.model, 'supported_tasks', ('predcls',))
    with pytest.raises(InputError, match=r'an image alone \(SGDet\); it needs labeled boxes'):
        inferencer.describe(scene)


def test_training_free_unsupported_task_is_named():
    with pytest.raises(InputError, match="'sgdet' is not one of predcls, the tasks of TrainingF"):
        TrainingFree({'objects': ['a'], 'predicates': ['on']}, {}, task='sgdet')


def test_describe_rejected_name_does_not_affect_later_calls(inferencer, scene):
    expected = inferencer.describe(scene, boxes=BOXES, top=2)
    with pytest.raises(InputError, match='token'):
        inferencer.describe(scene, ' '.join('x' * 90) + ',')
    assert inferencer.describe(scene, boxes=BOXES, top=2) == expected
