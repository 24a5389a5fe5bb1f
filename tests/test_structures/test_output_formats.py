import csv
import json

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmrahp import (
    Relation,
    SceneGraph,
    SceneObject,
    filter_graph,
    read_graphs,
    write_csv,
    write_graphml,
)
from mmrahp.cli import main
from mmrahp.structures.jsonl import write_graphs
from mmrahp.utils.spreadsheets import escape_text, format_csv_rows


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    objects = [
        SceneObject('Person', (10, 20, 200, 400), 0.9, {'track_id': 3}),
        SceneObject('=1+1', (-3, 2, 30.5, 47), None, {'track_id': 'a', 'tags': ['red']}),
        SceneObject('自行车 <&"\x01', (1, 2, 3, 4), 0.5),
    ]
    relations = [
        Relation(0, 'riding', 2, 0.6, 0.8),
        Relation(0, 'near, "by"', 1, 0.1, novel=True),
        Relation(1, 'on', 2),
    ]
    return SceneGraph('a.mp4', 640, 480, objects, relations, {'frame': 15, 'time': 0.5})


def read_csv(path):
    with open(path, encoding='utf-8-sig', newline='') as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    'text',
    ['=A1', '+1', '-ish', '@SUM(1)', ' =A1', '\t=1', '007', '1e5', '3-4', '1/2', '50%', '$5',
     'May 4', '3 pm', 'true', '#N/A', "'tis"],
)  # fmt: skip
def test_escape_text_with_convertible_text_adds_apostrophe(text):
    assert escape_text(text) == f"'{text}"


@pytest.mark.parametrize('text', ['person', 't-shirt', 'may', '7 up', '#1 jersey', '001.jpg', '马'])
def test_escape_text_with_plain_text_changes_nothing(text):
    assert escape_text(text) == text


@given(st.text() | st.text('=+-@\'",\r\n 1a'))
def test_format_csv_rows_with_any_text_is_reversible_and_no_formula(text):
    [[cell, number]] = csv.reader([format_csv_rows([[text, -1.5]])])
    assert (cell.removeprefix("'"), number) == (text, '-1.5')
    assert not cell.lstrip().startswith(tuple('=+-@'))


def test_write_csv_has_a_row_for_each_relation(graph):
    write_csv('a.csv', graph)
    first, second, _ = read_csv('a.csv')
    assert {key: value for key, value in first.items() if not key.startswith('object_')} == dict(
        image='a.mp4', frame='15', time='0.5', subject='Person', predicate='riding',
        object='自行车 <&"\x01', score='0.6', predicate_score='0.8', novel='False',
        subject_index='0', subject_score='0.9', subject_x1='10', subject_y1='20', subject_x2='200',
        subject_y2='400', subject_track_id='3',
    )  # fmt: skip
    keys = 'predicate', 'object', 'novel', 'object_x1', 'object_score'
    assert [second[key] for key in keys] == ['near, "by"', "'=1+1", 'True', '-3', '']


def test_write_graphml_with_two_graphs_is_read_by_networkx(graph):
    write_graphml('a.graphml', iter([graph, SceneGraph('b.jpg', 9, 9), graph]))
    network = networkx.read_graphml('a.graphml')
    assert list(network) == ['0:0', '0:1', '0:2', '2:0', '2:1', '2:2']
    assert network.nodes['2:0'] == dict(
        label='Person', score=0.9, x1=10, y1=20, x2=200, y2=400, track_id=3,
        image='a.mp4', width=640, height=480, frame=15, time=0.5,
    )  # fmt: skip
    assert json.loads(network.nodes['0:1']['extra']) == {'track_id': 'a', 'tags': ['red']}
    assert network.nodes['0:2']['label'] == '自行车 <&"\ufffd'
    assert network.edges['2:0', '2:1'] == dict(predicate='near, "by"', score=0.1, novel=True)


def test_filter_graph_keeps_matching_relations_and_their_objects(graph):
    filtered = filter_graph(graph, subject='person', predicate=['rides', 'on'], object='*')
    assert filtered.objects == [graph.objects[0], graph.objects[2]]
    assert filtered.relations == [Relation(0, 'riding', 1, 0.6, 0.8)]
    assert filter_graph(graph) == graph and len(graph.relations) == 3
    empty = filter_graph(graph, object='person')
    assert (empty.objects, empty.empty_reason) == ([], 'no relation matches the filter')


def test_convert_predictions_filters_and_keeps_frames_and_tracks(graph, capsys):
    graph.negative_relations = [Relation(0, 'ride', 1), Relation(2, 'on', 1)]
    write_graphs('a.jsonl', [graph, graph])
    for name in ('b.jsonl', 'b.csv', 'b.graphml'):
        assert main(['convert', 'a.jsonl', '--filter-predicate', 'ride', '--out', name]) == 0
    assert list(read_graphs('b.jsonl')) == [filter_graph(graph, predicate='ride')] * 2
    assert [(row['time'], row['subject_track_id']) for row in read_csv('b.csv')] == [
        ('0.5', '3')
    ] * 2
    assert list(networkx.read_graphml('b.graphml').edges) == [('0:0', '0:2'), ('1:0', '1:2')]
    assert '--to csv cannot store negative_relations; dropped 2' in capsys.readouterr().err
    assert main(['convert', 'a.jsonl', '--to', 'csv']) == 0
    assert capsys.readouterr().out.startswith('image,frame,time,subject,')


def test_convert_video_frames_to_json_lines_keeps_frames_and_tracks(graph, capsys):
    graph.extra['shot'] = 0
    write_graphs('a.jsonl', [graph])
    assert main(['convert', 'a.jsonl', '--out', 'b.jsonl']) == 0
    assert list(read_graphs('b.jsonl')) == [graph] and not capsys.readouterr().err
    assert main(['convert', 'a.jsonl', '--exclude', 'on', '--out', 'c.jsonl']) == 0
    assert 'drops frame, time, shot and track_id' in capsys.readouterr().err
