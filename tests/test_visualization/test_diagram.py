import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.visualization.diagram import MAX_RELATIONS, compute_layout

LABELS = st.sampled_from(['on', 'person', 'in the front of', '自行车', 'x' * 200, ''])


def make_graph(labels, triplets):
    objects = [SceneObject(label, (0, 0, 9, 9)) for label in labels]
    return SceneGraph(None, 10, 10, objects, [Relation(*triplet) for triplet in triplets])


@st.composite
def graphs(draw):
    labels = draw(st.lists(LABELS, min_size=1, max_size=12))
    index = st.integers(0, len(labels) - 1)
    return make_graph(labels, draw(st.lists(st.tuples(index, LABELS, index), max_size=30)))


def compute_distance(point, node):
    """How far a point lies outside a node's box."""
    return (np.abs(np.subtract(point, node.centre)) - np.divide(node.size, 2)).max()


@given(graphs())
def test_compute_layout_random_graph_has_no_overlap_or_overflow(graph):
    diagram = compute_layout(graph)
    boxes = [*diagram.nodes, *diagram.edges]
    assert len(boxes) == len(graph.objects) + len(graph.relations)
    for a, b in itertools.combinations(boxes, 2):
        assert (np.abs(np.subtract(a.centre, b.centre)) >= np.add(a.size, b.size) / 2).any()
    for box in boxes:
        half = np.divide(box.size, 2)
        assert (half <= box.centre).all() and (box.centre + half <= diagram.size).all()


@given(graphs())
def test_compute_layout_random_graph_edges_join_subject_label_and_object(graph):
    diagram = compute_layout(graph)
    for edge, relation in zip(diagram.edges, graph.relations, strict=True):
        assert 0 < compute_distance(edge.path[0], diagram.nodes[relation.subject]) < 20
        assert 0 < compute_distance(edge.path[-1], diagram.nodes[relation.object]) < 20
        assert min(math.dist(point, edge.centre) for point in edge.path) < 1


def test_compute_layout_single_triplet_points_right_and_duplicates_are_numbered():
    diagram = compute_layout(make_graph(['dog', 'cat', 'dog'], [(2, 'chase', 1)]))
    assert [node.text for node in diagram.nodes] == ['dog 1', 'cat', 'dog 2']
    _, cat, dog = diagram.nodes
    assert dog.centre[0] < diagram.edges[0].centre[0] < cat.centre[0]
    assert abs(dog.centre[1] - cat.centre[1]) < 2


def test_compute_layout_large_graph_notes_omitted_counts():
    pairs = itertools.permutations(range(100), 2)
    diagram = compute_layout(make_graph(['dog'] * 100, [(s, 'on', o) for s, o in pairs]))
    assert [edge.index for edge in diagram.edges] == list(range(MAX_RELATIONS))
    assert diagram.note == 'showing 30 of 9900 relations and 43 of 100 objects'
    assert compute_layout(make_graph([], [])).note == 'no objects'
    assert compute_layout(make_graph(['dog'], [])).note == 'no relations'
