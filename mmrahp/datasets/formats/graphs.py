"""Read a file of any format as scene graphs."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.json_files import read_head
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.jsonl import read_numbered_graphs
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES

logger = logging.getLogger(__name__)

# These locate the images, so they hold for the ground truth and the predictions alike.
IMAGE_OPTIONS = ('image_dir', 'sizes')


def read_located_graphs(
    path: str | Path,
    options: Mapping[str, Any] | None = None,
    *,
    predictions: bool = False,
    require_labels: bool = True,
) -> Iterator[tuple[str, SceneGraph]]:
    """Yield each image's location in the file ('line 7', 'image 12') and its graph.

    JSON Lines is streamed, with its names as written and without importing the other readers.

    Args:
        path: An annotation file, or a dataset's directory.
        options: The reader's attributes, and the format's name as 'format'; None is ignored.
        predictions: The file holds predictions to score against the file that ``options`` describe,
            so only the options that locate the images apply.
        require_labels: As for `read_numbered_graphs`; other formats always have labels.

    Raises:
        InputError: With the file, the location and the cause of the first error.
    """
    path = Path(path)
    options = {
        key: value
        for key, value in (options or {}).items()
        if value is not None and (key in IMAGE_OPTIONS or not predictions)
    }
    if options.keys() <= set(IMAGE_OPTIONS) and _is_json_lines(path):
        for line_number, graph in read_numbered_graphs(path, require_labels=require_labels):
            yield f'line {line_number}', graph
        return

    from mmrahp.datasets.formats.detect import get_reader_class, open_reader
    from mmrahp.datasets.validation import ValidationReport, format_findings

    format_name = options.pop('format', None)
    if predictions:
        options |= get_reader_class(path, format_name).EVALUATION_OPTIONS
    report = ValidationReport()
    table = open_reader(path, format_name, options).read(report)
    report.raise_errors()
    if report.warnings:
        logger.warning('%s', format_findings(report.warnings))
    for location, annotation in zip(table.locations.tolist(), table):
        yield location, annotation.to_graph(table.vocabulary)


def _is_json_lines(path: Path) -> bool:
    if not path.is_dir() and not path.is_file():
        return True  # Detection would consume a pipe.
    has_suffix = path.suffix.lower() in JSON_LINES_SUFFIXES
    if has_suffix and path.is_file() and b'"objects"' in read_head(path):
        return True

    from mmrahp.datasets.formats.detect import detect_format

    format_name = detect_format(path)
    if format_name is None:
        return path.is_file() and path.suffix.lower() != '.json'
    return format_name == 'jsonl'
