"""No order of calls, and no mix of threads, changes a result."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrahp import InputError, SceneGraphInferencer, SceneObject
from mmrahp.engine.checkpoint import write_checkpoint
from tests.test_hosts import tiny

BOXES = [(5, 5, 60, 90), (20, 10, 90, 70), (30, 40, 70, 95)]


def label_boxes(*labels):
    return [SceneObject(label, box) for label, box in zip(labels, BOXES)]


def list_calls(model):
    """Arguments of ``describe`` that cover each task, vocabulary and option, and two errors."""
    objects, predicates = model.vocabulary.objects, model.vocabulary.predicates
    calls = [
        dict(),
        dict(top=7, predicates=predicates[:2]),
        dict(top=30, predicates=[predicates[1], 'orbiting'], predicates_per_pair=2),
        dict(top=4, boxes=label_boxes(*objects[:3])),
        dict(top=4, boxes=label_boxes('', objects[1], '')),
        dict(predicates=' '.join('x' * 90) + ','),
        dict(top=5, boxes=label_boxes(objects[0], ' '.join('y' * 600))),
    ]
    if model.open_objects:
        calls += [
            dict(top=9, objects=[objects[0], 'zebra', 'kite']),
            dict(top=4, boxes=label_boxes('admiral', 'navy cap')),
            dict(top=4, boxes=label_boxes('otter', objects[0], 'raft'), predicates='floating on,'),
        ]
    return calls


def describe(inferencer, scene, arguments):
    try:
        return inferencer.describe(scene, **arguments)
    except InputError as error:
        return str(error)


def summarize_result(inferencer, scene, graph):
    if isinstance(graph, str):
        return graph
    indices = range(min(len(graph.relations), 2))
    return graph.to_dict(), [inferencer.explain(scene, graph, index) for index in indices]


@pytest.fixture(scope='module', params=['default', 'owlvit_vrd', *tiny.HOSTS])
def subject(request, sample_images, tmp_path_factory):
    """An inferencer, and each call's image features, arguments and result with an empty memo."""
    model = None if request.param == 'default' else request.param
    if model in tiny.HOSTS:
        directory = tmp_path_factory.mktemp(model)
        cfg = tiny.load_tiny_host_config(model, tiny.write_image_dataset(directory), directory)
        cfg.model.classifiers.rahp.select_with = 'relation'
        built = tiny.diversify_queries(tiny.build_model(cfg))
        model = directory / 'model.pth'
        vocabulary = built.vocabulary.to_dict()
        content = dict(config=cfg.to_dict(), vocabulary=vocabulary, state_dict=built.state_dict())
        write_checkpoint(model, content)
    inferencer = SceneGraphInferencer(model)
    scenes = [inferencer.look(sample_images / f'{name}.jpg') for name in ('officer', 'coffee')]
    cases = []
    for index, arguments in enumerate(list_calls(inferencer.model)):
        for module in inferencer.model.modules():
            getattr(module, 'clear_memo', list)()
        scene = scenes[index % 2]
        expected = summarize_result(inferencer, scene, describe(inferencer, scene, arguments))
        cases.append((scene, arguments, expected))
    assert sum(not isinstance(case[2], str) and bool(case[2][0]['relations']) for case in cases) > 3
    return inferencer, cases


@settings(max_examples=6)
@given(data=st.data(), thread_count=st.sampled_from([1, 4]))
def test_describe_any_order_and_threads_give_equal_results(subject, data, thread_count):
    inferencer, cases = subject
    drawn = data.draw(st.lists(st.sampled_from(cases), min_size=4, max_size=8))
    with ThreadPoolExecutor(thread_count) as pool:
        graphs = list(pool.map(lambda case: describe(inferencer, *case[:2]), drawn))
        # Each graph is explained after all other calls.
        scenes = [case[0] for case in drawn]
        actual = list(pool.map(summarize_result, [inferencer] * len(drawn), scenes, graphs))
    assert actual == [case[2] for case in drawn]


def test_describe_does_not_modify_model(subject):
    inferencer, cases = subject

    def get_attributes():
        modules = inferencer.model.modules()
        return [{k: id(v) for k, v in vars(m).items() if k != '_memo'} for m in modules]

    expected = get_attributes()
    for scene, arguments, _ in cases:
        describe(inferencer, scene, arguments)
        assert get_attributes() == expected


def test_describe_input_labels_do_not_accumulate(subject):
    inferencer, cases = subject
    if not inferencer.model.open_objects:
        with pytest.raises(InputError, match="not trained on the object 'otter'"):
            inferencer.describe(cases[0][0], boxes=label_boxes('otter', 'raft'))
        return
    # Together these labels exceed the 512 tokens of a grounding detector's prompt.
    for letter in 'abcdefghij':
        labels = [' '.join(letter * count) for count in (28, 29, 30)]
        graph = inferencer.describe(cases[0][0], boxes=label_boxes(*labels), top=3)
        assert [item.label for item in graph.objects] == labels and graph.relations


def test_explain_reordered_or_pickled_graph_is_unchanged(inferencer, sample_images):
    scene = inferencer.look(sample_images / 'officer.jpg')
    graph = inferencer.describe(scene, predicates='wearing, behind', top=5)
    expected = inferencer.explain(scene, graph, 0)
    reordered = pickle.loads(pickle.dumps(replace(graph, relations=graph.relations[::-1])))
    assert len(expected) == 3 and inferencer.explain(scene, reordered, 4) == expected


def test_load_state_dict_discards_compiled_vocabulary(sample_images):
    inferencer = SceneGraphInferencer('owlvit_vrd')
    scene, boxes = inferencer.look(sample_images / 'officer.jpg'), label_boxes('person', 'hat')
    before = inferencer.describe(scene, boxes=boxes, top=2)
    weights = inferencer.model.state_dict()
    weights['classifier.adapter.entity.weight'] = torch.flipud(
        weights['classifier.adapter.entity.weight']
    )
    inferencer.model.load_state_dict(weights)
    assert inferencer.describe(scene, boxes=boxes, top=2) != before
