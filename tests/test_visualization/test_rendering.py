import numpy as np
import pytest
from PIL import Image, ImageColor

from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.visualization import draw_graph, text
from mmrahp.visualization.diagram import compute_layout


def make_graph(width=400, height=200, novel=False):
    person = SceneObject('person', (0.25 * width, 0.25 * height, 0.5 * width, 0.75 * height))
    bike = SceneObject('bike', (0.6 * width, 0.5 * height, 2 * width, height))
    return SceneGraph(None, width, height, [person, bike], [Relation(0, 'ride', 1, novel=novel)])


def get_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


@pytest.mark.parametrize('image_size', [(400, 200), (100, 50)])
def test_draw_graph_any_image_scale_draws_box_at_its_coordinates(image_size):
    graph = make_graph()
    pixels = np.asarray(draw_graph(Image.new('RGB', image_size, (1, 2, 3)), graph))
    left, top, right, bottom = get_bounding_box((pixels == (1, 2, 3)).all(axis=2))
    color = ImageColor.getrgb(compute_layout(graph).nodes[0].color)
    actual = get_bounding_box((pixels[top:bottom, left:right] == color).all(axis=2))
    # The tag sits above the box, so the top edge is not compared.
    assert actual[[0, 2, 3]] == pytest.approx([200, 400, 300], abs=2)


def test_draw_graph_novel_predicate_is_dashed():
    def count_dashes(novel):
        pixels = np.asarray(draw_graph(Image.new('RGB', (400, 200)), make_graph(novel=novel)))[
            :, 816:
        ]
        color = ImageColor.getrgb(compute_layout(make_graph()).nodes[0].color)
        _, top, right, bottom = get_bounding_box((pixels == color).all(axis=2))
        shaft = pixels[top:bottom, right + 6 : right + 30]
        is_drawn = (shaft < 200).any(axis=(0, 2))
        return int(is_drawn[0]) + (np.diff(is_drawn.astype(int)) == 1).sum()

    assert count_dashes(novel=False) == 1
    assert count_dashes(novel=True) >= 2


@pytest.mark.parametrize('size', [(1, 1), (20_000, 10), (10, 20_000)])
def test_draw_graph_extreme_aspect_ratio_has_bounded_size(size):
    for graph in (make_graph(*size), SceneGraph(None, *size)):
        visualization = draw_graph(Image.new('RGB', size), graph)
        assert min(visualization.size) >= 200 and max(visualization.size) <= 1400


@pytest.mark.parametrize(
    'characters', ['自行车骑', 'じてんしゃ', '자전거', 'вело', 'دراجة', 'אופן']
)
def test_render_text_mask_without_system_fonts_has_distinct_glyphs(characters, monkeypatch):
    monkeypatch.setattr('matplotlib.font_manager.findSystemFonts', list)
    glyphs = {text.render_text_mask(letter, 16).tobytes() for letter in [*characters, '\U0010fffd']}
    assert len(glyphs) == len(characters) + 1  # a missing glyph would be the same box each time


@pytest.mark.parametrize('label', ['$x^2$', '<b>a</b>', 'a自b'])
def test_measure_text_width_markup_is_measured_literally(label):
    expected = sum(text.measure_text_width(letter, 40) - 2 for letter in label)
    assert text.measure_text_width(label, 40) == pytest.approx(expected, abs=6)
