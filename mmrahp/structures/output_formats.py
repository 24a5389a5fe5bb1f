"""Write scene graphs as CSV or GraphML, one graph at a time, so that memory stays constant."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar
from xml.sax.saxutils import escape

import orjson

from mmrahp.structures.graph import BOX_KEYS, SceneGraph
from mmrahp.structures.jsonl import serialize_graph
from mmrahp.utils.files import atomic_write, get_base_directory, is_stream
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES
from mmrahp.utils.spreadsheets import BYTE_ORDER_MARK, format_csv_rows

_ROLES = ('subject', 'object')
_RELATION_COLUMNS = ('subject', 'predicate', 'object', 'score', 'predicate_score', 'novel')
_OBJECT_COLUMNS = ('index', 'score', *BOX_KEYS, 'track_id')

# The attributes of each GraphML element, with their types. Other keys go in 'extra', as JSON.
_GRAPHML_KEYS: dict[str, dict[str, type]] = {
    'node': dict(
        label=str,
        **dict.fromkeys(('score', *BOX_KEYS), float),
        track_id=int,
        image=str,
        width=int,
        height=int,
        frame=int,
        time=float,
        extra=str,
    ),
    'edge': dict(predicate=str, score=float, predicate_score=float, novel=bool, extra=str),
}
_GRAPHML_TYPES = {str: 'string', float: 'double', int: 'long', bool: 'boolean'}
_NON_XML_CHARACTER = re.compile('[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]')


class Encoder:
    """Transcodes the lines of one JSON Lines output. This base class returns them unchanged.

    Attributes:
        header: The text before the first line's.
        footer: The text after the last line's.
        dropped_negative_count: The negative relations so far that the format could not store.
    """

    SUFFIXES: ClassVar[tuple[str, ...]] = JSON_LINES_SUFFIXES
    header = ''
    footer = ''

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.dropped_negative_count = 0

    @property
    def is_json_lines(self) -> bool:
        return self.SUFFIXES == JSON_LINES_SUFFIXES

    def encode_line(self, line: str) -> str:
        return line

    def _parse_line(self, line: str) -> dict[str, Any]:
        record = orjson.loads(line)
        self.dropped_negative_count += len(record.get('negative_relations', ()))
        return record


class CsvEncoder(Encoder):
    """A row for each line, with the keys in ``COLUMNS``."""

    SUFFIXES = ('.csv',)
    COLUMNS: ClassVar[tuple[str, ...]]

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.header = BYTE_ORDER_MARK * (not is_stream(path)) + ','.join(self.COLUMNS) + '\r\n'

    def encode_line(self, line: str) -> str:
        rows = self.build_rows(self._parse_line(line))
        return format_csv_rows(map(row.get, self.COLUMNS) for row in rows)

    def build_rows(self, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield record


class RelationCsvEncoder(CsvEncoder):
    """A row for each relation of a graph."""

    COLUMNS = (
        'image',
        'frame',
        'time',
        *_RELATION_COLUMNS,
        *(f'{role}_{key}' for role in _ROLES for key in _OBJECT_COLUMNS),
    )

    def build_rows(self, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for relation in record['relations']:
            row = {key: record.get(key) for key in ('image', 'frame', 'time')}
            row |= {key: relation.get(key) for key in _RELATION_COLUMNS}
            row['novel'] = bool(row['novel'])
            for role in _ROLES:
                item = _flatten_box(record['objects'][relation[role]]) | {'index': relation[role]}
                row[role] = item['label']
                row |= {f'{role}_{key}': item.get(key) for key in _OBJECT_COLUMNS}
            yield row


class GraphMLEncoder(Encoder):
    """One directed graph with the nodes of every line, since most readers load only one.

    networkx's writer is not used, because it needs all nodes in memory to declare the keys.
    """

    SUFFIXES = ('.graphml', '.xml')
    header = ''.join(
        [
            '<?xml version="1.0" encoding="UTF-8"?>\n',
            '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n',
            *(
                f'<key id="{tag}_{name}" for="{tag}" attr.name="{name}" '
                f'attr.type="{_GRAPHML_TYPES[value_type]}"/>\n'
                for tag, keys in _GRAPHML_KEYS.items()
                for name, value_type in keys.items()
            ),
            '<graph edgedefault="directed">\n',
        ]
    )
    footer = '</graph>\n</graphml>\n'
    _graph_count = 0

    def encode_line(self, line: str) -> str:
        record, prefix = self._parse_line(line), f'{self._graph_count}:'
        self._graph_count += 1
        shared = {key: record.get(key) for key in ('image', 'width', 'height', 'frame', 'time')}
        elements = [
            _format_element('node', f'id="{prefix}{index}"', shared | _flatten_box(item))
            for index, item in enumerate(record['objects'])
        ]
        for relation in record['relations']:
            subject, target = (f'{prefix}{relation.pop(role)}' for role in _ROLES)
            elements.append(
                _format_element('edge', f'source="{subject}" target="{target}"', relation)
            )
        return ''.join(elements)


ENCODERS: dict[str, type[Encoder]] = dict(
    jsonl=Encoder, csv=RelationCsvEncoder, graphml=GraphMLEncoder
)


def create_encoder(path: str | Path, format_name: str | None = None) -> Encoder:
    """Return the encoder of a key of `ENCODERS`; by default, the one that the suffix names."""
    suffix = os.path.splitext(path)[1].lower().removeprefix('.')
    return ENCODERS.get(format_name or suffix, Encoder)(path)


def encode_graphs(encoder: Encoder, graphs: Iterable[SceneGraph]) -> Iterator[str]:
    """Yield the text of the encoder's file, piece by piece."""
    base_directory = get_base_directory(encoder.path)
    yield encoder.header
    for graph in graphs:
        yield encoder.encode_line(serialize_graph(graph, base_directory))
    yield encoder.footer


def write_csv(path: str | Path, graphs: SceneGraph | Iterable[SceneGraph]) -> None:
    """Write a row for each relation, atomically. Labels stay text in a spreadsheet."""
    _write_file(RelationCsvEncoder(path), graphs)


def write_graphml(path: str | Path, graphs: SceneGraph | Iterable[SceneGraph]) -> None:
    """Write one GraphML graph atomically. Object ``j`` of graph ``i`` is the node ``'i:j'``."""
    _write_file(GraphMLEncoder(path), graphs)


def _write_file(encoder: Encoder, graphs: SceneGraph | Iterable[SceneGraph]) -> None:
    texts = encode_graphs(encoder, [graphs] if isinstance(graphs, SceneGraph) else graphs)
    with atomic_write(encoder.path, 'wb') as file:
        file.writelines(map(str.encode, texts))


def _flatten_box(item: dict[str, Any]) -> dict[str, Any]:
    flattened = dict(item)
    return flattened | dict(zip(BOX_KEYS, flattened.pop('box')))


def _format_element(tag: str, xml_attributes: str, record: dict[str, Any]) -> str:
    values, extra = {}, {}
    for key, value in record.items():
        value_type = _GRAPHML_KEYS[tag].get(key) if key != 'extra' else None
        if type(value) is value_type or (type(value), value_type) == (int, float):
            values[key] = value
        elif value is not None:
            extra[key] = value
    if extra:
        values['extra'] = extra
    data = ''.join(f'<data key="{tag}_{k}">{_format_value(v)}</data>' for k, v in values.items())
    return f'<{tag} {xml_attributes}>{data}</{tag}>\n'


def _format_value(value: Any) -> str:
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    return escape(_NON_XML_CHARACTER.sub('\ufffd', text), {'\r': '&#13;'})
