"""Validate a dataset, and report each error with its location."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm.contrib.concurrent import thread_map

from mmrahp.datasets.table import AnnotationTable
from mmrahp.structures.annotation import to_json_number
from mmrahp.utils.errors import InputError

# A box is reported if it exceeds the image by more than this ratio of the width or height.
MAX_OVERSHOOT_RATIO = 0.1
# Large public sets have a few such boxes and size mismatches. Above this ratio, they are errors.
MAX_WARNING_RATIO = 0.01

_BOX_FORMAT_HINT = 'boxes must be [x1, y1, x2, y2] in pixels of the upright image'


@dataclass
class ValidationReport:
    """Collects one-line findings: errors stop training, warnings do not."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError(format_findings(self.errors))


def format_findings(findings: list[str]) -> str:
    suffix = f' (and {len(findings) - 1:,} more; `mmrahp check` lists them)'
    return findings[0] + suffix * (len(findings) > 1)


def check_annotations(
    table: AnnotationTable, source: str, report: ValidationReport
) -> AnnotationTable:
    """Check ids, indices and boxes, and return the table without the invalid images."""
    errors = [*_find_invalid_ids(table), *_find_invalid_boxes(table)]
    warnings = list(_find_outside_boxes(table))
    if len(warnings) > MAX_WARNING_RATIO * len(table.boxes):
        errors, warnings = errors + warnings, []
    for findings, messages in ((errors, report.errors), (warnings, report.warnings)):
        messages += [
            f'{source}, {table.locations[index]}: {cause}' for index, cause in sorted(findings)
        ]
    if not errors:
        return table
    return table.select_images(~np.isin(np.arange(len(table)), [index for index, _ in errors]))


def check_images_exist(
    table: AnnotationTable, source: str, report: ValidationReport, layout_hint: str = ''
) -> np.ndarray:
    """Return the mask [N] of existing image files. If none exists, errors get ``layout_hint``."""
    exists = np.array(
        [os.path.isfile(table.get_image_path(index)) for index in range(len(table))], bool
    )
    hint = '' if exists.any() else layout_hint
    report.errors += [
        f'{source}, {table.locations[index]}: '
        f'the image {table.get_image_path(index)} is missing{hint}'
        for index in np.flatnonzero(~exists).tolist()
    ]
    return exists


def check_images(
    table: AnnotationTable,
    source: str,
    image_indices: Sequence[int],
    read_size: Callable[[str], tuple[int, int]],
    report: ValidationReport,
) -> None:
    """Open the images at ``image_indices`` with ``read_size``, and compare with their ``sizes``."""

    def try_read_size(index: int) -> tuple[int, int] | InputError:
        try:
            return read_size(table.get_image_path(index))
        except InputError as error:
            return error

    mismatches = []
    sizes = thread_map(try_read_size, image_indices, desc='Opening images', delay=2, disable=None)
    for index, size in zip(image_indices, sizes):
        location = f'{source}, {table.locations[index]}'
        annotated_size = tuple(table.sizes[index].tolist())
        if isinstance(size, InputError):
            report.errors.append(f'{location}: {size}')
        elif any(annotated_size) and size != annotated_size:
            hint = '; sizes and boxes refer to the upright image, after its EXIF rotation'
            mismatches.append(
                f'{location}: {table.get_image_path(index)} is {size[0]}x{size[1]}, '
                f'but annotated as {annotated_size[0]}x{annotated_size[1]}'
                f'{hint * (size == annotated_size[::-1])}'
            )
    is_warning = len(mismatches) <= MAX_WARNING_RATIO * len(image_indices)
    (report.warnings if is_warning else report.errors).extend(mismatches)


def count_anomalies(table: AnnotationTable) -> dict[str, int]:
    """Count the anomalies that are common in public datasets and do not stop training."""
    endpoints = table.get_relation_endpoints()
    pairs = endpoints[:, 0] * len(table.boxes) + endpoints[:, 1]
    predicate_count = max(len(table.vocabulary.predicates), 1)
    triplets = np.unique(pairs * predicate_count + table.relations[:, 2])
    _, predicates_per_pair = np.unique(triplets // predicate_count, return_counts=True)
    sizes = table.sizes[table.box_image_indices]
    is_out_of_bounds = (table.boxes[:, :2] < 0) | ((table.boxes[:, 2:] > sizes - 1) & (sizes > 0))
    return {
        'images without relations': int((table.get_relation_counts() == 0).sum()),
        'images listed more than once': len(table) - len(np.unique(table.images)),
        'duplicate triplets': len(pairs) - len(triplets),
        'relations from an object to itself': int((endpoints[:, 0] == endpoints[:, 1]).sum()),
        'pairs with several predicates': int((predicates_per_pair > 1).sum()),
        'boxes that exceed the image bounds': int(is_out_of_bounds.any(axis=1).sum()),
    }


def _find_invalid_ids(table: AnnotationTable) -> Iterator[tuple[int, str]]:
    vocabulary = table.vocabulary
    columns: list[tuple[str, np.ndarray, int | np.ndarray, np.ndarray]] = [
        ('object id', table.labels, len(vocabulary.objects), table.box_image_indices)
    ]
    for prefix, triplets, image_indices in (
        ('', table.relations, table.relation_image_indices),
        ('negative_relations: ', table.negative_relations, table.negative_image_indices),
    ):
        box_counts = table.get_box_counts()[image_indices]
        columns += [
            (f'{prefix}predicate id', triplets[:, 2], len(vocabulary.predicates), image_indices),
            (f'{prefix}subject index', triplets[:, 0], box_counts, image_indices),
            (f'{prefix}object index', triplets[:, 1], box_counts, image_indices),
        ]
    for field_name, values, counts, image_indices in columns:
        counts = np.broadcast_to(counts, values.shape)
        for row in np.flatnonzero((values < 0) | (values >= counts)):
            cause = f'is out of range: there are {counts[row]}, indexed from 0'
            yield image_indices[row], f'{field_name} {values[row]} {cause}'


def _find_invalid_boxes(table: AnnotationTable) -> Iterator[tuple[int, str]]:
    boxes, image_indices = table.boxes, table.box_image_indices
    for row in np.flatnonzero(~np.isfinite(boxes).all(axis=1)).tolist():
        yield image_indices[row], f'{_format_box(table, row)} is not four numbers'
    for row in np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(axis=1)).tolist():
        yield image_indices[row], f'{_format_box(table, row)} is inverted; {_BOX_FORMAT_HINT}'
    max_coordinates = np.zeros(len(table))
    np.fmax.at(max_coordinates, image_indices, boxes.max(axis=1))
    for index in np.flatnonzero((max_coordinates > 0) & (max_coordinates < 1.5)).tolist():
        yield index, f'the boxes look normalized to 0..1; {_BOX_FORMAT_HINT}'


def _find_outside_boxes(table: AnnotationTable) -> Iterator[tuple[int, str]]:
    sizes = table.sizes[table.box_image_indices]
    top_left, bottom_right = table.boxes[:, :2], table.boxes[:, 2:]
    exceeds_margin = (top_left < -MAX_OVERSHOOT_RATIO * sizes) | (
        bottom_right > (1 + MAX_OVERSHOOT_RATIO) * sizes
    )
    is_outside = (exceeds_margin | (top_left > sizes) | (bottom_right < 0)) & (sizes > 0)
    for row in np.flatnonzero(is_outside.any(axis=1)).tolist():
        width, height = sizes[row]
        cause = (
            f'{_format_box(table, row)} is outside the {width}x{height} image; {_BOX_FORMAT_HINT}'
        )
        yield table.box_image_indices[row], cause


def _format_box(table: AnnotationTable, row: int) -> str:
    return f'the box {[to_json_number(round(value, 2)) for value in table.boxes[row].tolist()]}'
