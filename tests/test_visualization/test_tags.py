import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmrahp.visualization.rendering import draw_tagged_boxes
from mmrahp.visualization.tags import place_tags

CANVAS_SIZE = (400, 300)
BOXES = st.builds(
    lambda x, y, width, height: (x, y, min(x + width, 400), min(y + height, 300)),
    *(st.integers(0, limit) for limit in (400, 300, 200, 200)),
)


def is_overlapping(first, second):
    return (np.maximum(first[:2], second[:2]) < np.minimum(first[2:], second[2:])).all()


@given(st.lists(BOXES, max_size=8))
def test_place_tags_random_boxes_have_disjoint_tags_on_the_canvas(boxes):
    tags = place_tags(np.reshape(boxes, (-1, 4)), ['person 1'] * len(boxes), CANVAS_SIZE)
    assert [tag.box for tag in tags] == boxes
    for first, second in itertools.combinations(tags, 2):
        assert not is_overlapping(first.bounds, second.bounds)
    for tag in tags:
        assert min(tag.bounds) >= 0 and np.less_equal(tag.bounds[2:], CANVAS_SIZE).all()
        assert tag.leader or is_overlapping(tag.bounds, np.add(tag.box, (-3, -3, 3, 3)))


def test_place_tags_without_free_space_flags_the_colliding_tags():
    tags = place_tags(np.array([[0, 0, 120, 40]] * 6), ['a long label'] * 6, (120, 40))
    assert [tag.collides for tag in tags] == [False, False, True, True, True, True]


@pytest.mark.parametrize('small_box', [(104, 84, 116, 96), (0, 0, 12, 12), (388, 0, 399, 12)])
def test_draw_tagged_boxes_small_object_stays_visible(small_box):
    canvas = Image.new('RGB', CANVAS_SIZE, (1, 2, 3))
    # The first small box is at the default position of the large box's tag.
    boxes = np.array([(100, 100, 300, 250), small_box])
    draw_tagged_boxes(canvas, boxes, ['person', 'ball'], ['red', 'blue'])
    left, top, right, bottom = small_box
    assert (np.asarray(canvas)[top + 1 : bottom, left + 1 : right] == (1, 2, 3)).all()
