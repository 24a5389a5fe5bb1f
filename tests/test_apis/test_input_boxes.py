"""The forms of ``boxes=``, their scores, and boxes without labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrahp import SceneObject
from mmrahp.apis.inputs import parse_boxes
from mmrahp.utils.errors import InputError

CUP, PLATE = [171, 17, 411, 308], [76, 68, 481, 390]
OBJECTS = [SceneObject('cup', tuple(CUP)), SceneObject('plate', tuple(PLATE))]
NAMES = dict(objects='person, cup, plate', predicates='on, next to', top=2)


@pytest.fixture(scope='module', params=['inferencer', 'default_inferencer'])
def describe(request, sample_images):
    inferencer = request.getfixturevalue(request.param)
    scene = inferencer.look(sample_images / 'coffee.jpg')
    return lambda boxes: inferencer.describe(scene, boxes=boxes, **NAMES)


@pytest.mark.parametrize('convert', [list, np.array, np.float32, torch.tensor])
def test_parse_boxes_array_gives_unlabeled_objects(convert):
    assert parse_boxes(convert([CUP, PLATE])) == [replace(item, label='') for item in OBJECTS]
    assert parse_boxes(convert([])) == []


def test_parse_boxes_dicts_keep_scores_and_extra_keys():
    record = dict(label='cup', box=np.array(CUP), score=np.float32(0.5), track_id=3)
    expected = SceneObject('cup', tuple(CUP), 0.5, dict(track_id=3))
    assert parse_boxes([record, OBJECTS[1]]) == [expected, OBJECTS[1]]


@pytest.mark.parametrize(
    'boxes, cause',
    [
        (dict(label='cup', box=CUP), 'not a dict'),
        ('boxes.jsonl', 'not a str'),
        (CUP, r'boxes\[0\]: the box must be four numbers'),
        (np.ones((2, 6)), 'must be four numbers'),
        ([CUP, dict(label='cup', bbox=CUP)], r'boxes\[1\]: "box" is missing'),
        (np.array([[0.1, 0.1, 0.5, 0.5]]), 'looks normalized'),
    ],
)
def test_parse_boxes_invalid_input_is_named(boxes, cause):
    with pytest.raises(InputError, match=cause):
        parse_boxes(boxes)


@settings(max_examples=5)
@given(scores=st.lists(st.none() | st.floats(0.05, 1), min_size=2, max_size=2), is_labeled=...)
def test_box_scores_multiply_relation_scores(describe, scores, is_labeled: bool):
    boxes = [
        replace(item, label=item.label * is_labeled, score=score)
        for item, score in zip(OBJECTS, scores)
    ]
    graph = describe(boxes)
    assert all(score in (None, item.score) for item, score in zip(graph.objects, scores))
    factor = np.prod([item.score or 1 for item in graph.objects])
    expected = [factor * relation.predicate_score for relation in graph.relations]
    assert [r.score for r in graph.relations] == pytest.approx(expected, rel=2e-3) and expected


def test_box_scores_change_the_ranking(describe):
    def list_pairs(first_score):
        boxes = [replace(OBJECTS[0], score=first_score), OBJECTS[1], OBJECTS[0]]
        return [{r.subject, r.object} for r in describe(boxes).relations]

    assert list_pairs(1e-4) == [{1, 2}, {1, 2}] and any(0 in pair for pair in list_pairs(1))


def test_box_score_in_percent_is_rejected(describe):
    with pytest.raises(InputError, match=r'object 0 \(cup\): score 87 is not within 0..1'):
        describe([replace(OBJECTS[0], score=87), OBJECTS[1]])


def test_box_outside_the_image_is_rejected(describe):
    with pytest.raises(InputError, match=r'object 1 \(plate\): .* entirely outside .* 600x400'):
        describe([OBJECTS[0], replace(OBJECTS[1], box=(76, 401, 481, 500))])


def test_array_boxes_get_labels(describe):
    graph = describe(np.array([CUP, PLATE]))
    assert [(item.label, item.box) for item in graph.objects] == [(o.label, o.box) for o in OBJECTS]


def test_call_takes_an_array_for_each_image(inferencer, sample_images):
    path, boxes = sample_images / 'coffee.jpg', np.array([CUP, PLATE])
    assert inferencer([path], boxes=boxes[None], **NAMES) == [
        inferencer(path, boxes=boxes, **NAMES)
    ]
