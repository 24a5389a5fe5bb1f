import json
import os
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmrahp import InputError, Relation, SceneGraph, SceneObject
from mmrahp.structures.jsonl import (
    parse_graph,
    read_graphs,
    read_numbered_graphs,
    serialize_graph,
    write_graphs,
)


def build_line(box=(1, 2, 30, 40), relation=None, **changes):
    record = {
        'image': 'images/a.jpg',
        'width': 64,
        'height': 48,
        'objects': [{'label': 'Tea_Cup', 'box': [5, 5, 70, 9]}, {'label': '桌', 'box': box}],
        'relations': [{'subject': 0, 'predicate': 'on top of', 'object': 1, **(relation or {})}],
    }
    return json.dumps(record | changes, ensure_ascii=False)


def read_text_as_graphs(tmp_path, text):
    (tmp_path / 'g.jsonl').write_bytes(text.encode())
    return list(read_graphs(tmp_path / 'g.jsonl'))


def test_read_graphs_with_out_of_bounds_box_keeps_boxes_and_labels(tmp_path):
    objects = [SceneObject('Tea_Cup', (5, 5, 70, 9)), SceneObject('桌', (1, 2, 30, 40))]
    image = str(tmp_path / 'images/a.jpg')
    assert read_text_as_graphs(tmp_path, build_line()) == [
        SceneGraph(image, 64, 48, objects, [Relation(0, 'on top of', 1)])
    ]


@pytest.mark.parametrize(
    'text',
    [
        f'\ufeff{build_line()}\n\ufeff{build_line()}',
        f'{build_line()}\r\n{build_line()}\r\n',
        f'{build_line()}\r{build_line()}\r',
        f'\n \n  {build_line()} \n\n\t\n{build_line()}\n\n',
        f'{build_line()}\n'
        + build_line(relation={'predicate': ' on  top\u00a0of ', 'object': 1.0}),
        f'{build_line()}\n' + build_line(image='images\\a.jpg', width=64.0),
    ],
)
def test_read_graphs_with_formatting_variants_returns_equal_graphs(tmp_path, text):
    assert read_text_as_graphs(tmp_path, text) == 2 * read_text_as_graphs(tmp_path, build_line())


@pytest.mark.parametrize(
    ('invalid_line', 'cause'),
    [
        (build_line(box=[30, 2, 1, 40]), 'objects[1]: the box [30,2,1,40] is inverted'),
        (
            build_line(box=[0.1, 0.2, 0.5, 0.9]),
            'objects[1]: the box [0.1,0.2,0.5,0.9] looks normalized',
        ),
        (build_line(objects=[{'label': 'a', 'box': [0, 0, 1, 1], 'score': 1}]), 'looks normalized'),
        (build_line(box=['1', 2, 3, 4]), 'must be four numbers'),
        (build_line(box=[True, 2, 3, 4]), 'must be four numbers'),
        (build_line(box=[1, 2, 3]), 'must be four numbers'),
        (build_line(box=[1, 2, 3, 1e30]), 'the limit'),
        (build_line(box=[float('nan'), 2, 3, 4]), 'NaN'),
        (
            build_line(objects=[{'label': 'a', 'bbox': []}]),
            '"box" is missing; it has ["label","bbox"]',
        ),
        (build_line(relation={'object': 2}), 'relations[0]: "object" is 2, out of range'),
        (build_line(relation={'subject': -1}), '"subject" is -1, out of range'),
        (build_line(relation={'subject': 'cup'}), '"subject" must be an index'),
        (build_line(relation={'predicate': 3}), '"predicate" must be a non-empty string'),
        (build_line(relation={'score': 'high'}), '"score" must be a number'),
        (build_line(width=-3), '"width" must be an integer'),
        (build_line().replace('"relations"', '"Relationships"'), 'must be spelled "relations"'),
        (build_line()[:50], 'not valid JSON'),
        ('{', 'one complete record per line'),
        ('[' * 5000, 'not valid JSON'),
    ],
    ids=lambda value: value[-25:],
)
def test_read_graphs_with_invalid_line_reports_line_and_cause(tmp_path, invalid_line, cause):
    with pytest.raises(InputError, match=rf'g\.jsonl, line 3: .*{re.escape(cause)}'):
        read_text_as_graphs(tmp_path, f'{build_line()}\n\n{invalid_line}\n')


def test_parse_graph_with_scored_subpixel_box_accepts_it():
    record = json.loads(build_line(box=[0, 0, 0.5, 0.9]))
    record['objects'][1]['score'] = 0.01
    assert parse_graph(record).objects[1].box == (0, 0, 0.5, 0.9)


def test_read_numbered_graphs_with_on_error_skips_invalid_lines(tmp_path):
    (tmp_path / 'g.jsonl').write_text(f'invalid\n{build_line()}\n7\n')
    errors = []
    assert [n for n, _ in read_numbered_graphs(tmp_path / 'g.jsonl', errors.append)] == [2]
    assert len(errors) == 2


def test_read_graphs_with_unreadable_file_reports_cause(tmp_path):
    with pytest.raises(InputError, match='none.jsonl: No such file'):
        list(read_graphs(tmp_path / 'none.jsonl'))
    (tmp_path / 'g.jsonl').write_text(build_line(), encoding='utf-16')
    with pytest.raises(InputError, match='save it as UTF-8'):
        list(read_graphs(tmp_path / 'g.jsonl'))


def test_serialize_graph_with_extra_keys_preserves_them(tmp_path):
    text = build_line(relation={'score': 0.5, 'why': ['close']}, camera='front')
    assert json.loads(
        serialize_graph(read_text_as_graphs(tmp_path, text)[0], tmp_path)
    ) == json.loads(text)


@pytest.mark.parametrize('output_path', ['g.jsonl', 'other/g.jsonl', 'link/g.jsonl'])
def test_write_graphs_to_any_directory_keeps_image_path_valid(tmp_path, monkeypatch, output_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'nested/target').mkdir(parents=True)
    (tmp_path / 'link').symlink_to('nested/target')
    (tmp_path / 'a.jpg').touch()
    write_graphs(output_path, [SceneGraph('a.jpg', 1, 1)])
    assert os.path.samefile(next(read_graphs(output_path)).image, 'a.jpg')
    assert str(tmp_path) not in (tmp_path / output_path).read_text()


KEYS = st.sampled_from(
    ['image', 'width', 'height', 'objects', 'relations', 'label', 'box', 'subject', 'object']
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(st.sampled_from(['', 'objects', 'relations']), KEYS, VALUES)
def test_parse_graph_with_arbitrary_value_raises_or_round_trips(list_key, key, value):
    record = json.loads(build_line())
    (record[list_key][0] if list_key else record)[key] = value
    graph = None
    with suppress(InputError):
        graph = parse_graph(record)
    assert graph is None or repr(parse_graph(graph.to_dict())) == repr(graph)
