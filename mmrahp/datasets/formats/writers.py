"""Write annotations in the VG150 layout, or as COCO with relations."""

import filecmp
import io
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path

import h5py
import numpy as np
import orjson
from tqdm import tqdm

from mmrahp.datasets.formats import vg150
from mmrahp.datasets.table import AnnotationTable
from mmrahp.structures.annotation import NameIds, to_json_number
from mmrahp.structures.jsonl import get_relative_path
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_base_directory
from mmrahp.utils.outputs import OutputGuard

logger = logging.getLogger(__name__)

_IMAGE_LIST_FILE, _DICTIONARY_FILE, _H5_FILE = 'image_data.json', 'VG-SGG-dicts.json', 'VG-SGG.h5'
# Readers prefer these to the files that are written.
_SHADOWING_FILES = ('VG-SGG-with-attri.h5', 'VG-SGG-dicts-with-attri.json')


def write_coco(table: AnnotationTable, path: Path, guard: OutputGuard) -> None:
    """Write one file. Ids start at 1, since SGG-Benchmark takes id 0 for the background."""
    _require_sizes(table)
    boxes = np.hstack([table.boxes[:, :2], table.boxes[:, 2:] - table.boxes[:, :2]])
    relations = np.column_stack(
        [table.relation_image_indices, table.get_relation_endpoints(), table.relations[:, 2]]
    )
    directory = get_base_directory(path)
    file_names = [table.get_image_path(index) for index in range(len(table))]
    file_names = [
        get_relative_path(name, directory) if directory else os.path.abspath(name)
        for name in file_names
    ]
    document = {
        'images': [
            {'file_name': name, 'width': w, 'height': h}
            for name, (w, h) in zip(file_names, table.sizes.tolist())
        ],
        'annotations': [
            {
                'image_id': index + 1,
                'category_id': label + 1,
                'bbox': [to_json_number(value) for value in box],
                'area': to_json_number(box[2] * box[3]),
                'iscrowd': 0,
            }
            for index, label, box in zip(
                table.box_image_indices.tolist(), table.labels.tolist(), boxes.tolist()
            )
        ],
        'categories': [{'name': name} for name in table.vocabulary.objects],
        'rel_annotations': [
            dict(zip(('image_id', 'subject_id', 'object_id', 'predicate_id'), row))
            for row in (relations + 1).tolist()
        ],
        'rel_categories': [{'name': name} for name in table.vocabulary.predicates],
    }
    document_with_ids = {
        key: [{'id': number, **item} for number, item in enumerate(items, 1)]
        for key, items in document.items()
    }
    guard.write_json(path, document_with_ids, indent=None)


def check_vg150_directory(directory: Path, guard: OutputGuard) -> None:
    """Raise unless the annotation files of a VG150 layout may be written there."""
    guard.check_directory(directory)
    for name in (_H5_FILE, _DICTIONARY_FILE, _IMAGE_LIST_FILE, *_SHADOWING_FILES):
        guard.check(directory / name)


def write_vg150(
    train: AnnotationTable,
    test: AnnotationTable | None,
    directory: Path,
    guard: OutputGuard | None = None,
) -> None:
    """Write the h5 file, its dictionary, the image list and ``VG_100K/<id>.jpg``.

    Boxes are clipped to the image, and rounded to 1/1024 of its long side.
    """
    guard = guard or OutputGuard()
    check_vg150_directory(directory, guard)
    table = train if test is None else _concatenate_tables(train, test)
    _require_sizes(table)
    arrays = {
        'split': np.where(np.arange(len(table)) < len(train), vg150.TRAIN, vg150.TEST),
        'boxes_1024': _encode_boxes(table, vg150.LONG_SIDE),
        'boxes_512': _encode_boxes(table, vg150.LONG_SIDE // 2),
        'labels': table.labels[:, None] + 1,
        'relationships': table.get_relation_endpoints(),
        'predicates': table.relations[:, 2:] + 1,
    }
    for key_name, counts in (('box', table.get_box_counts()), ('rel', table.get_relation_counts())):
        arrays[f'img_to_first_{key_name}'] = np.where(counts > 0, counts.cumsum() - counts, -1)
        arrays[f'img_to_last_{key_name}'] = np.where(counts > 0, counts.cumsum() - 1, -1)

    ids = _assign_image_ids(table)
    _copy_images(table, ids, directory / 'VG_100K', guard)
    images = [
        {'image_id': image_id, 'width': w, 'height': h, 'original_name': os.path.basename(image)}
        for image_id, (w, h), image in zip(ids, table.sizes.tolist(), table.images.tolist())
    ]
    buffer = io.BytesIO()
    with h5py.File(buffer, 'w') as h5:
        for key, array in arrays.items():
            h5[key] = array.astype(np.int32)
    contents = {
        _IMAGE_LIST_FILE: orjson.dumps(images, option=orjson.OPT_APPEND_NEWLINE),
        _DICTIONARY_FILE: orjson.dumps(_build_dictionary(table), option=orjson.OPT_INDENT_2),
        _H5_FILE: buffer.getvalue(),
    }
    # The three files are joined by index, so none is replaced until all are written.
    with ExitStack() as stack:
        for name, content in contents.items():
            file = stack.enter_context(guard.open(directory / name, 'wb'))
            file.write(content)
            file.flush()
    _rename_shadowing_files(directory)


def _rename_shadowing_files(directory: Path) -> None:
    for path in (directory / name for name in _SHADOWING_FILES):
        if path.exists():
            backups = (Path(f'{path}.bak{number or ""}') for number in count())
            backup = next(name for name in backups if not os.path.lexists(name))
            path.rename(backup)
            logger.warning('%s: renamed to %s, since readers would prefer it', path, backup.name)


def _require_sizes(table: AnnotationTable) -> None:
    for index in np.flatnonzero(~table.sizes.all(axis=1))[:1]:
        raise InputError(
            f'{table.get_image_path(index)}: its size is not annotated and the image cannot '
            'be read; set --images or --sizes'
        )


def _concatenate_tables(first: AnnotationTable, second: AnnotationTable) -> AnnotationTable:
    """Concatenate two tables, merging their vocabularies."""
    objects, predicates = NameIds(first.vocabulary.objects), NameIds(first.vocabulary.predicates)
    labels = np.array([objects[name] for name in second.vocabulary.objects], int)
    ids = np.array([predicates[name] for name in second.vocabulary.predicates], int)
    second_annotations = list(second)
    for annotation in second_annotations:
        annotation.labels = labels[annotation.labels]
        annotation.relations[:, 2] = ids[annotation.relations[:, 2]]
    entries = list(zip([*first.locations, *second.locations], [*first, *second_annotations]))
    return AnnotationTable.from_annotations(
        Vocabulary(objects.names, predicates.names), '', entries
    )


def _encode_boxes(table: AnnotationTable, long_side: int) -> np.ndarray:
    sizes = table.sizes[table.box_image_indices]
    scale = long_side / sizes.max(axis=1, keepdims=True)
    scaled_boxes = (table.boxes.clip(0, np.tile(sizes, 2)) * scale).round()
    size = scaled_boxes[:, 2:] - scaled_boxes[:, :2]
    # Rounded up, because readers truncate center - size / 2.
    return np.hstack([scaled_boxes[:, :2] + np.ceil(size / 2), size])


def _assign_image_ids(table: AnnotationTable) -> list[int]:
    """Return the numeric file stems if they are unique, else 1, 2, ...; never a corrupted id."""
    stems = [Path(image).stem for image in table.images.tolist()]
    stem_ids = [int(stem) for stem in stems if stem.isdecimal() and len(stem) < 10]
    if len(set(stem_ids).difference(vg150.CORRUPTED_IDS)) == len(table):
        return stem_ids
    return list(islice((i for i in count(1) if i not in vg150.CORRUPTED_IDS), len(table)))


def _copy_images(
    table: AnnotationTable, ids: Sequence[int], directory: Path, guard: OutputGuard
) -> None:
    """Copy the images byte for byte: decoders detect the format by content, not by suffix."""
    sources = [Path(table.get_image_path(index)) for index in range(len(table))]
    guard.add_inputs(sources)
    copies, missing = [], []
    for source, image_id in zip(sources, ids):
        target = directory / f'{image_id}.jpg'
        if not source.is_file():
            missing.append(source)
            if target.exists() and source.stem != target.stem:
                raise InputError(f'{source}: no such file, and {target} would be used instead')
        elif not target.exists():
            copies.append((source, target))
        elif not (source.samefile(target) or filecmp.cmp(source, target, shallow=False)):
            guard.check(target)
            copies.append((source, target))
    guard.copy_files(tqdm(copies, 'Copying images', delay=2, disable=None))
    if missing:
        logger.warning(
            '%d images are missing and were not copied, such as %s', len(missing), missing[0]
        )


def _build_dictionary(table: AnnotationTable) -> dict[str, dict]:
    class_lists = (
        ('label', 'object_count', table.vocabulary.objects, table.labels),
        ('predicate', 'predicate_count', table.vocabulary.predicates, table.relations[:, 2]),
    )
    dictionary: dict[str, dict] = {}
    for key_name, count_key, names, ids in class_lists:
        dictionary[f'{key_name}_to_idx'] = {name: index for index, name in enumerate(names, 1)}
        dictionary[f'idx_to_{key_name}'] = {str(index): name for index, name in enumerate(names, 1)}
        dictionary[count_key] = dict(zip(names, np.bincount(ids, minlength=len(names)).tolist()))
    return dictionary
