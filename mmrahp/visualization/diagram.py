"""The node-and-edge diagram of a scene graph as plain geometry, for an image or a web page."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mmrahp.structures.graph import SceneGraph
from mmrahp.visualization.layout import compute_centers
from mmrahp.visualization.text import measure_text_width, truncate_label

MAX_RELATIONS = 30
MAX_ISOLATED_OBJECTS = 12
NODE_FONT_SIZE = 16
EDGE_FONT_SIZE = 15

# Each has a contrast ratio of at least 4.5 with white text.
COLORS = (
    '#2563eb', '#dc2626', '#15803d', '#9333ea', '#c2570c', '#0e7490', '#db2777', '#4d7c0f',
    '#4338ca', '#92400e', '#0f766e', '#a21caf', '#475569', '#9f1239', '#1e40af', '#a16207',
)  # fmt: skip
_MARGIN = 24

Point = tuple[float, float]
# The fields below are keys of the HTTP API, so `centre` keeps its spelling.


@dataclass(frozen=True)
class Node:
    """An object, by its `index` in the graph. Repeated labels are numbered in `text`."""

    index: int
    text: str
    color: str
    centre: Point
    size: Point


@dataclass(frozen=True)
class Edge:
    """A relation, by its `index` in the graph: a label, and a `path` from subject to object."""

    index: int
    text: str
    novel: bool
    centre: Point
    size: Point
    path: list[Point]


@dataclass(frozen=True)
class Diagram:
    """Nodes and edges in pixels from the top left, and a `note` on what is omitted."""

    size: Point
    nodes: list[Node]
    edges: list[Edge]
    note: str


def compute_layout(graph: SceneGraph, max_relations: int = MAX_RELATIONS) -> Diagram:
    """Lay out the graph's first relations, their objects, and the first few other objects."""
    relations = graph.relations[:max_relations]
    related = {index for relation in relations for index in (relation.subject, relation.object)}
    isolated = [index for index in range(len(graph.objects)) if index not in related]
    object_indices = sorted([*related, *isolated[:MAX_ISOLATED_OBJECTS]])
    if not object_indices:
        return Diagram((2 * _MARGIN, 2 * _MARGIN), [], [], 'no objects')

    labels = _number_duplicates(
        [truncate_label(graph.objects[index].label) for index in object_indices]
    )
    predicates = [truncate_label(relation.predicate) for relation in relations]
    sizes = np.array(
        [(measure_text_width(label, NODE_FONT_SIZE) + 22, 30) for label in labels]
        + [(measure_text_width(predicate, EDGE_FONT_SIZE) + 8, 20) for predicate in predicates],
        dtype=float,
    )
    endpoints = np.searchsorted(object_indices, [(r.subject, r.object) for r in relations]).reshape(
        -1, 2
    )
    centers = compute_centers(sizes, endpoints) + _MARGIN

    nodes = [
        Node(
            index,
            label,
            COLORS[node_index % len(COLORS)],
            _to_point(centers[node_index]),
            _to_point(sizes[node_index]),
        )
        for node_index, (index, label) in enumerate(zip(object_indices, labels, strict=True))
    ]
    edges = []
    for index, (subject, target) in enumerate(endpoints):
        center, size = _to_point(centers[len(nodes) + index]), _to_point(sizes[len(nodes) + index])
        path = _compute_edge_path(nodes[subject], center, nodes[target])
        novel = bool(relations[index].novel)
        edges.append(Edge(index, predicates[index], novel, center, size, path))
    extent = (centers + sizes / 2).max(axis=0) + _MARGIN
    return Diagram(
        _to_point(extent), nodes, edges, _describe_omissions(graph, len(nodes), len(edges))
    )


def _number_duplicates(labels: list[str]) -> list[str]:
    counts = Counter(labels)
    return [
        f'{label} {labels[: node_index + 1].count(label)}' if counts[label] > 1 else label
        for node_index, label in enumerate(labels)
    ]


def _compute_edge_path(subject: Node, label: Point, target: Node) -> list[Point]:
    """Return a smooth line through the label, between the borders of the two nodes."""
    start, middle, end = np.array([subject.centre, label, target.centre])
    tangent = (end - start) / 4
    if subject is target:
        tangent = (middle - start)[::-1] * (0.7, -0.7)
    t = np.linspace(0, 1, 40)[:, None]
    halves = [
        (1 - t) ** 2 * first + 2 * t * (1 - t) * control + t**2 * last
        for first, control, last in [
            (start, middle - _limit_tangent(tangent, middle - start), middle),
            (middle, middle + _limit_tangent(tangent, end - middle), end),
        ]
    ]
    outside = [
        half[(np.abs(half - node.centre) > np.array(node.size) / 2 + 2).any(axis=1)]
        for half, node in zip(halves, (subject, target), strict=True)
    ]
    return [_to_point(point) for point in np.concatenate([outside[0], outside[1][1:]])]


def _limit_tangent(tangent: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Shorten a tangent that would make the curve overshoot its node."""
    return tangent * min(1, 0.6 * np.hypot(*span) / np.hypot(*tangent))


def _describe_omissions(graph: SceneGraph, node_count: int, edge_count: int) -> str:
    parts = [
        f'{count} of {total} {noun}'
        for count, total, noun in [
            (edge_count, len(graph.relations), 'relations'),
            (node_count, len(graph.objects), 'objects'),
        ]
        if count < total
    ]
    if parts:
        return 'showing ' + ' and '.join(parts)
    return '' if graph.relations else 'no relations'


def _to_point(values: np.ndarray) -> Point:
    return round(float(values[0]), 1), round(float(values[1]), 1)
