"""The toolbox's own format, scene-graph JSON Lines, as a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mmrahp.datasets.formats.graph_reader import GraphReader
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.jsonl import read_numbered_graphs
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES


@register_format('jsonl')
@dataclass(kw_only=True)
class JsonLinesReader(GraphReader):
    """Reads one image per line."""

    TITLE = 'JSON Lines'
    SUFFIXES = JSON_LINES_SUFFIXES
    JSON_KEY = rb'objects"\s*:\s*\['

    def get_default_image_dir(self) -> Path:
        return self.path.parent

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, SceneGraph]]:
        graphs = read_numbered_graphs(
            self.path,
            on_error=lambda error: report.errors.append(str(error)),
            resolve_paths=False,
        )
        return ((f'line {line_number}', graph) for line_number, graph in graphs)
