import inspect
import io

import networkx
import numpy as np
import pytest
from PIL import Image

from mmrahp import InputError, Relation, SceneGraph, SceneObject


@pytest.fixture
def graph():
    objects = [SceneObject('person', (10, 20, 200, 400), 0.9), SceneObject('bike', (3, 2, 30, 47))]
    relations = [Relation(0, 'ride', 1, 0.6, 0.8), Relation(0, 'push', 1, 0.1, novel=True)]
    return SceneGraph('a.jpg', 640, 480, objects, relations)


def test_repr_with_relations_lists_at_most_20_triplets(graph):
    assert repr(graph).splitlines() == [
        'SceneGraph(a.jpg, 640x480, 2 objects, 2 relations)',
        '  0.600  person[0] ride bike[1]',
        '  0.100  person[0] push bike[1] (novel)',
    ]
    assert graph.triplets() == [('person', 'ride', 'bike'), ('person', 'push', 'bike')]
    graph.relations *= 50
    assert str(graph).splitlines()[21:] == ['  ... and 80 more']


def test_to_dict_with_unset_fields_omits_them(graph):
    record = graph.to_dict()
    assert record['objects'][1] == {'label': 'bike', 'box': [3, 2, 30, 47]}
    assert record['relations'] == [
        {'subject': 0, 'predicate': 'ride', 'object': 1, 'score': 0.6, 'predicate_score': 0.8},
        {'subject': 0, 'predicate': 'push', 'object': 1, 'score': 0.1, 'novel': True},
    ]


def test_to_networkx_with_parallel_relations_keeps_directed_edges(graph):
    network = graph.to_networkx()
    assert dict(network.nodes(data='label')) == {0: 'person', 1: 'bike'}
    assert list(network.edges(data='predicate')) == [(0, 1, 'ride'), (0, 1, 'push')]


@pytest.mark.parametrize('image', ['a.jpg', None])
def test_to_networkx_with_nested_and_numpy_values_writes_graphml(graph, image, tmp_path):
    graph.image, graph.extra = image, {'time': 1.5, 'note': None}
    graph.objects[1].box = tuple(np.array([3, 2, 30, 47], np.float32))
    graph.objects[1].extra = {'track_id': np.int64(4), 'tags': ['red']}
    graph.relations[0].extra = {'region_prompts': [{'score': 0.5}]}
    networkx.write_graphml(graph.to_networkx(), tmp_path / 'a.graphml')
    network = networkx.read_graphml(tmp_path / 'a.graphml')
    assert (network.graph.get('image'), network.graph['time']) == (image, 1.5)
    assert network.nodes['1'] == dict(
        label='bike', x1=3, y1=2, x2=30, y2=47, track_id=4, tags='["red"]'
    )
    assert [data for *_, data in network.edges(data=True)] == [
        dict(predicate='ride', score=0.6, predicate_score=0.8, region_prompts='[{"score":0.5}]'),
        dict(predicate='push', score=0.1, novel=True),
    ]


def test_repr_jpeg_without_renderer_returns_none(graph):
    assert graph._repr_jpeg_() is None
    with pytest.raises(InputError, match='draw_graph'):
        graph.draw()
    graph.renderer = lambda graph: Image.new('RGB', (graph.width, 7))
    assert Image.open(io.BytesIO(graph._repr_jpeg_())).size == (640, 7)


def test_signature_with_deferred_annotations_is_inspectable():
    assert 'renderer' in inspect.signature(SceneGraph).parameters
    assert inspect.signature(SceneGraph.draw).return_annotation == 'Image'
