"""`negative_relations` from the JSON Lines file to the dataset and `mmrahp convert`."""

import json

import pytest

from mmrahp.cli import main
from mmrahp.datasets.dataset import JsonLinesDataset
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.structures.jsonl import parse_graph, read_graphs, write_graphs
from mmrahp.utils.errors import InputError

OBJECTS = [
    SceneObject('cat', (0, 0, 10, 10)),
    SceneObject('person', (20, 0, 40, 30)),
    SceneObject('horse', (30, 10, 60, 40)),
]
NEGATIVES = [Relation(1, 'feeding', 2), Relation(1, 'holding', 0), Relation(2, 'riding', 1)]


@pytest.fixture
def annotation_path(tmp_path):
    """Three images: without relations, with both types, and with a negative relation only."""
    path = tmp_path / 'val.jsonl'
    graphs = [
        SceneGraph(str(tmp_path / f'{name}.jpg'), 64, 48, OBJECTS, positives)
        for name, positives in zip('abc', [[], [Relation(1, 'riding', 2)], []])
    ]
    graphs[1].negative_relations, graphs[2].negative_relations = NEGATIVES, NEGATIVES[:1]
    write_graphs(path, graphs)
    (tmp_path / 'objects.txt').write_text('cat\nperson\nhorse\n')
    (tmp_path / 'predicates.txt').write_text('feeding\nholding\nriding\n')
    return path


def test_write_graphs_with_negatives_round_trips(annotation_path):
    graphs = list(read_graphs(annotation_path))
    assert [graph.negative_relations for graph in graphs] == [[], NEGATIVES, NEGATIVES[:1]]
    assert graphs[1].extra == {}
    assert 'negative_relations' not in json.loads(annotation_path.read_text().splitlines()[0])


@pytest.mark.parametrize(
    ('key', 'negative', 'message'),
    [
        ('negative_relations', Relation(1, 'on', 3), r'negative_relations\[0\]: "object" is 3'),
        ('negative_relations', Relation(1, 'Riding', 2), 'is also in "relations"'),
        ('negativeRelations', Relation(1, 'on', 2), 'must be spelled "negative_relations"'),
    ],
)
def test_parse_graph_with_invalid_negative_raises(key, negative, message):
    record = SceneGraph('a.jpg', 64, 48, OBJECTS, [Relation(1, 'riding', 2)]).to_dict()
    with pytest.raises(InputError, match=message):
        parse_graph(record | {key: [negative.to_dict()]})


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        ({}, [[[1, 2, 0], [1, 0, 1], [2, 1, 2]]]),
        ({'test_mode': True}, [[[1, 2, 0], [1, 0, 1], [2, 1, 2]], [[1, 2, 0]]]),
        ({'novel_predicates': ['feeding']}, [[[1, 0, 1], [2, 1, 2]]]),
        ({'novel_objects': ['cat']}, [[[0, 1, 0], [1, 0, 2]]]),
        ({'overlapping_only': True}, [[[1, 2, 0], [2, 1, 2]]]),
        ({'exclude': ['feeding']}, [[[1, 0, 0], [2, 1, 1]]]),
    ],
)
def test_dataset_with_filters_applies_them_to_negatives(annotation_path, options, expected):
    dataset = JsonLinesDataset(annotation_path.name, str(annotation_path.parent), **options)
    samples = map(dataset.get_data_info, range(len(dataset)))
    assert [sample['negative_relations'].tolist() for sample in samples] == expected


def test_convert_to_jsonl_keeps_negatives(annotation_path):
    output_path = annotation_path.with_name('converted.jsonl')
    assert not main(['convert', str(annotation_path), '--out', str(output_path)])
    assert output_path.read_text() == annotation_path.read_text()


def test_convert_to_coco_warns_about_dropped_negatives(annotation_path, capsys):
    output_path = annotation_path.with_name('coco.json')
    assert not main(['convert', str(annotation_path), '--to', 'coco', '--out', str(output_path)])
    assert 'cannot store negative_relations; dropped 4' in capsys.readouterr().err
