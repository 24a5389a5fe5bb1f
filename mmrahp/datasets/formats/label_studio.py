"""Label Studio's JSON export of image regions and the relations between them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from mmrahp.datasets.formats.base import STRUCTURE_ERRORS
from mmrahp.datasets.formats.graph_reader import GraphReader
from mmrahp.datasets.formats.image_paths import find_image
from mmrahp.datasets.formats.json_files import iter_json_items
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.structures.photos import IMAGE_SUFFIXES
from mmrahp.utils.errors import InputError

_SHAPES = ('rectangle', 'polygon', 'ellipse')
_UNSUPPORTED_SHAPES = ('keypoint', 'brush', 'bitmask', 'vector')
_UPLOAD_PREFIX = re.compile(r'(?<=/upload/)(\d+/)[0-9a-f]{8}-')


@register_format('label-studio')
@dataclass(kw_only=True)
class LabelStudioReader(GraphReader):
    """Reads one annotation per task: that marked as ground truth, else the last one updated.

    A rotated rectangle, a polygon or an ellipse gives its enclosing box.
    """

    TITLE = 'Label Studio'
    JSON_KEY = rb'from_name"|was_cancelled"|(?:rectangle|polygon|ellipse)labels"'

    def get_default_image_dir(self) -> Path:
        directory = super().get_default_image_dir()
        return directory if directory.is_dir() else self.path.parent

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, SceneGraph]]:
        locations_by_warning: dict[str, list[str]] = defaultdict(list)
        for index, task in iter_json_items(self.path):
            if not isinstance(task, dict) or 'data' not in task:
                raise InputError(
                    f'{self.path}: expected a list of tasks with "data" and "annotations"; '
                    'export as JSON, since JSON-MIN omits the relations'
                )
            location, warnings = f'task {task.get("id", index)}', set[str]()
            try:
                if (results := _select_results(task, warnings)) is not None:
                    graph = _parse_results(results, warnings)
                    graph.image = self._locate_image(_get_image_url(task['data'], results))
                    yield location, graph
            except STRUCTURE_ERRORS as error:
                self.report_error(location, error, report)
            for warning in sorted(warnings):
                locations_by_warning[warning].append(location)
        for warning, locations in locations_by_warning.items():
            report.warnings.append(
                f'{self.path}, {locations[0]}: {warning} ({len(locations):,} in all)'
            )

    def _locate_image(self, url: str) -> str:
        """Uploads get a random prefix, which the original files lack."""
        parts = urlsplit(url)
        local_path = parse_qs(parts.query).get('d') if 'local-files' in parts.path else None
        stored_path = local_path[0] if local_path else unquote(parts.path)
        original_path = _UPLOAD_PREFIX.sub(r'\1', stored_path)
        return (
            find_image(stored_path, self.image_directory)
            or find_image(original_path, self.image_directory)
            or (original_path if local_path else original_path.rpartition('/')[2])
        )


def _select_results(task: dict, warnings: set[str]) -> list[dict] | None:
    annotations = [item for item in task.get('annotations', ()) if not item.get('was_cancelled')]
    if not annotations:
        warnings.add('skipped, since it has no submitted annotation')
        return None
    annotations = [item for item in annotations if item.get('ground_truth')] or annotations
    if len(annotations) > 1:
        warnings.add('has several annotations; the last one updated is used')
    return max(reversed(annotations), key=lambda item: item.get('updated_at') or '')['result']


def _get_image_url(data: dict, results: list[dict]) -> str:
    """The labeling configuration, which the export omits, names the field that holds the image."""
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    for key in (*(item.get('to_name') for item in results if 'original_width' in item), 'image'):
        if key in texts:
            return texts[key]
    urls = [
        text
        for text in texts.values()
        if any(part.lower().endswith(IMAGE_SUFFIXES) for part in text.split('?'))
    ]
    if len(urls) != 1:
        raise InputError(f'expected one image among the fields of "data", found {len(urls)}')
    return urls[0]


def _parse_results(results: list[dict], warnings: set[str]) -> SceneGraph:
    # A region has a result for each control tag, as with <Rectangle> beside <Labels>.
    shapes: dict[str, dict] = {}
    labels: dict[str, list[str]] = defaultdict(list)
    for index, result in enumerate(results):
        region_id, result_type = result.get('id', f'#{index}'), result['type'].lower()
        if result_type.startswith(_SHAPES):
            shapes.setdefault(region_id, result)
        elif result_type.startswith(_UNSUPPORTED_SHAPES):
            warnings.add(f'regions of type {result_type} are skipped')
        if result_type.endswith('labels'):
            labels[region_id] += result['value'].get(result_type) or ()
    graph = SceneGraph(None, 0, 0)
    for region_id, shape in shapes.items():
        if shape.get('item_index'):
            raise InputError('it has several images; only one per task is supported')
        if len(labels[region_id]) != 1:
            raise InputError(f'region {region_id} must have one label, not {labels[region_id]}')
        graph.width, graph.height = int(shape['original_width']), int(shape['original_height'])
        box = _compute_box(shape['value'], graph.width, graph.height)
        graph.objects.append(SceneObject(labels[region_id][0], box))
    indices = {region_id: index for index, region_id in enumerate(shapes)}
    for result in results:
        if result['type'] == 'relation':
            graph.relations += _parse_relation(result, indices)
    return graph


def _compute_box(value: dict, width: int, height: int) -> tuple:
    """Return the enclosing (x1, y1, x2, y2) in pixels of a shape given in percent."""
    x_scale, y_scale = width / 100, height / 100
    angle = math.radians(float(value.get('rotation') or 0))
    cos, sin = math.cos(angle), math.sin(angle)
    if 'points' in value:
        xs = [float(x) * x_scale for x, _ in value['points']]
        ys = [float(y) * y_scale for _, y in value['points']]
    else:
        x, y = float(value['x']) * x_scale, float(value['y']) * y_scale
        if 'radiusX' in value:  # (x, y) is the center.
            a, b = float(value['radiusX']) * x_scale, float(value['radiusY']) * y_scale
            dx, dy = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
            xs, ys = [x - dx, x + dx], [y - dy, y + dy]
        else:  # (x, y) is the top left corner, about which the rectangle rotates.
            w, h = float(value['width']) * x_scale, float(value['height']) * y_scale
            xs = [x, x + w * cos, x - h * sin, x + w * cos - h * sin]
            ys = [y, y + w * sin, y + h * cos, y + w * sin + h * cos]
    if not math.isfinite(sum(xs) + sum(ys)):
        raise InputError(f'the coordinates of a region must be finite, not {value}')
    if angle:  # The enclosing box of a rotated shape may extend past the image.
        return max(min(xs), 0), max(min(ys), 0), min(max(xs), width), min(max(ys), height)
    return min(xs), min(ys), max(xs), max(ys)


def _parse_relation(result: dict, indices: dict[str, int]) -> list[Relation]:
    name = f'the relation from {result["from_id"]} to {result["to_id"]}'
    if result['from_id'] not in indices or result['to_id'] not in indices:
        raise InputError(f'{name} must link two rectangles, polygons or ellipses')
    if not result.get('labels'):
        raise InputError(f'{name} has no label; add <Relations> to the labeling configuration')
    pair = indices[result['from_id']], indices[result['to_id']]
    pairs = {'right': [pair], 'left': [pair[::-1]], 'bi': [pair, pair[::-1]]}
    direction = result.get('direction', 'right')
    if direction not in pairs:
        raise InputError(f'{name} has the direction {direction!r}; expected right, left or bi')
    return [
        Relation(subject, label, target)
        for subject, target in pairs[direction]
        for label in result['labels']
    ]
