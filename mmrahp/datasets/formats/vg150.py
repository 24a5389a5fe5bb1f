"""Visual Genome in the VG150 layout (Xu et al., 2017): an h5 file, a dictionary, an image list."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from mmrahp.datasets.formats.base import (
    Reader,
    compute_validation_size,
    normalize_id,
    validate_subset,
)
from mmrahp.datasets.formats.image_paths import list_vg_directories, locate_vg_images
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.table import AnnotationTable
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

LONG_SIDE = 1024
TRAIN, VAL, TEST = 0, 1, 2
# In image_data.json, but not in the h5 file.
CORRUPTED_IDS = (1592, 1722, 4616, 4617)
H5_NAMES = ('VG-SGG-with-attri.h5', 'VG-SGG.h5')
MAX_VALIDATION_IMAGES = 5000

_GLIP_UNSEEN_HINT = (
    "; the original h5 lacks it, and OvSGTR's has it: stanford_filtered/ in "
    'https://huggingface.co/JosephZ/OvSGTR/resolve/main/vg_data.tar.gz (see docs/datasets.md). '
    "To test on all images instead, set split_key='split'"
)


@register_format('vg150')
@dataclass(kw_only=True)
class VGReader(Reader):
    """Reads an h5 file, or the default one in a directory.

    Attributes:
        subset: 'train', 'val' or 'test', each without the images that have no relation.
            By default every image.
        split_key: The array that flags training and test images, such as 'split_GLIPunseen'.
            By default SGG-Benchmark's 'split_rel' if the file has it, else 'split'.
        pixel_boxes: The boxes are corners in pixels, not VG's centers and sizes at 1024.
    """

    TITLE = 'VG150'
    LAYOUT = 'VG-SGG.h5, VG-SGG-dicts.json, image_data.json and VG_100K/ in one directory'
    SUFFIXES = ('.h5', '.hdf5')
    READS_DIRECTORY = True

    subset: str | None = None
    split_key: str | None = None
    pixel_boxes: bool = False

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        return path.is_dir() and any(path.glob('*-SGG*.h5'))

    def __post_init__(self) -> None:
        validate_subset(self.subset)
        if self.path.suffix.lower() not in self.SUFFIXES and not self.path.is_file():
            candidates = [self.path / name for name in H5_NAMES if (self.path / name).is_file()]
            candidates = candidates or sorted(self.path.glob('*-SGG*.h5'))
            self.path = candidates[0] if candidates else self.path / H5_NAMES[-1]

    def get_default_image_dir(self) -> Path:
        # OvSGTR keeps the h5 file in stanford_filtered/, beside the image directory.
        for root in (self.path.parent, self.path.absolute().parent.parent):
            directories = list_vg_directories(root)
            if directories and (root == self.path.parent or 'VG_100K' in directories):
                return root if len(directories) > 1 else root / directories[0]
        return self.path.parent / 'VG_100K'

    def read_vocabulary(self) -> Vocabulary:
        # Published dictionaries differ in their class names, so the h5 file's own has priority.
        matching_path = self.path.with_name(self.path.stem.replace('-SGG', '-SGG-dicts') + '.json')
        candidates = list(self.path.parent.glob('*dicts*.json'))
        path = candidates[0] if len(candidates) == 1 else matching_path
        dictionary = self.load_json(path)
        with self.wrap_structure_errors(path):
            return Vocabulary(
                _sort_by_id(dictionary['label_to_idx']),
                _sort_by_id(dictionary['predicate_to_idx']),
            )

    def read_table(self, report: ValidationReport) -> AnnotationTable:
        arrays, split_key = self._read_arrays()
        flags, first_box = arrays[split_key], arrays['img_to_first_box']
        images, sizes = self._read_image_list(len(flags))
        names = [
            image.get('file_name') or f'{normalize_id(image["image_id"])}.jpg' for image in images
        ]
        if list_vg_directories(Path(self.image_directory)):
            names = locate_vg_images(Path(self.image_directory), names)
        ids = [image.get('image_id', name) for image, name in zip(images, names)]
        box_rows, box_image_indices = self._get_rows(arrays, 'box', len(arrays['labels']))
        relation_rows, relation_image_indices = self._get_rows(
            arrays, 'rel', len(arrays['predicates'])
        )
        endpoints = arrays['relationships'][relation_rows] - first_box[relation_image_indices, None]
        predicates = arrays['predicates'].reshape(-1)[relation_rows] - 1
        table = AnnotationTable(
            self.file_vocabulary,
            self.image_directory,
            images=np.array(names, str),
            locations=np.array([f'image {image_id}' for image_id in ids], str),
            sizes=sizes,
            boxes=self._decode_boxes(arrays['boxes_1024'][box_rows], sizes[box_image_indices]),
            labels=arrays['labels'].reshape(-1)[box_rows].astype(np.int64) - 1,
            box_image_indices=box_image_indices,
            relations=np.column_stack([endpoints, predicates]).astype(np.int64),
            relation_image_indices=relation_image_indices,
        )
        if self.subset is None:
            return table
        has_val_flag = split_key == 'split_rel' or bool((flags == VAL).any())
        return table.select_images(
            select_subset(table, flags, self.subset, self.require_relations, has_val_flag)
        )

    def _read_arrays(self) -> tuple[dict[str, np.ndarray], str]:
        """Return the arrays by key, and the key of the split flags."""
        keys = ['boxes_1024', 'labels', 'relationships', 'predicates']
        keys += [
            f'img_to_{bound}_{row_type}'
            for bound in ('first', 'last')
            for row_type in ('box', 'rel')
        ]
        try:
            with h5py.File(self.path) as file:
                split_key = self.split_key or ('split_rel' if 'split_rel' in file else 'split')
                keys.append(split_key)
                if missing := [key for key in keys if key not in file]:
                    hint = _GLIP_UNSEEN_HINT if missing == ['split_GLIPunseen'] else ''
                    raise InputError(f'{self.path}: has no array {", ".join(missing)}{hint}')
                return {key: file[key][:] for key in keys}, split_key
        except OSError as error:
            raise InputError(f'{self.path}: not an h5 file, or truncated') from error

    def _read_image_list(self, count: int) -> tuple[list[dict], np.ndarray]:
        """Return the image records and sizes [N, 2], which are joined to the h5 file by index."""
        path = self.path.with_name('image_data.json')
        if not path.exists():
            if '*' not in self.fallback_sizes:
                raise InputError(
                    f'{path}: no such file; if all images have one size, set --sizes WxH'
                )
            images = [{'image_id': index} for index in range(count)]
            return images, np.tile(self.fallback_sizes['*'], (count, 1))
        with self.wrap_structure_errors(path):
            images = self.load_json(path)
            if len(images) != count:
                images = [image for image in images if image.get('image_id') not in CORRUPTED_IDS]
            if len(images) != count:
                raise InputError(
                    f'{path}: lists {len(images):,} usable images, but {self.path.name} has '
                    f'{count:,}; the two are joined by index, so none may be removed'
                )
            sizes = np.array([(image['width'], image['height']) for image in images], np.int64)
            return images, sizes.reshape(count, 2)

    def _get_rows(
        self, arrays: dict[str, np.ndarray], row_type: str, row_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the 'box' or 'rel' arrays in image order, and their image indices."""
        first, last = arrays[f'img_to_first_{row_type}'], arrays[f'img_to_last_{row_type}']
        counts = np.where(first < 0, 0, last - first + 1)
        for image_index in np.flatnonzero((counts < 0) | (last >= row_count))[:1]:
            raise InputError(
                f'{self.path}: img_to_last_{row_type}[{image_index}] is {last[image_index]}, '
                'out of range'
            )
        image_indices = np.arange(len(first)).repeat(counts)
        return np.arange(len(image_indices)) + (first - (counts.cumsum() - counts))[
            image_indices
        ], image_indices

    def _decode_boxes(self, stored_boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return boxes [B, 4] in pixels, for images of ``sizes`` [B, 2]."""
        stored_boxes = stored_boxes.astype(np.float64)
        if self.pixel_boxes:
            return stored_boxes
        if stored_boxes.size and (stored_boxes.max(axis=1) > 1.1 * LONG_SIDE).mean() > 0.05:
            raise InputError(
                f'{self.path}: boxes_1024 reaches {stored_boxes.max():.0f}, so it does not hold '
                'centers and sizes at 1024; if it holds corners in pixels, set pixel_boxes '
                '(--pixel-boxes)'
            )
        # The reference implementation truncates the corner; published metrics depend on that.
        corner = np.trunc(stored_boxes[:, :2] - stored_boxes[:, 2:] / 2)
        boxes = np.hstack([corner, corner + stored_boxes[:, 2:]])
        boxes *= sizes.max(axis=1, keepdims=True) / LONG_SIDE
        return boxes.clip(0, np.tile(sizes - 1, 2))


def select_subset(
    table: AnnotationTable,
    flags: np.ndarray,
    subset: str,
    require_relations: bool,
    has_val_flag: bool = False,
) -> np.ndarray:
    """Return the mask [N] of the images in ``subset``.

    Args:
        flags: [N] `TRAIN`, `VAL` or `TEST`.
        require_relations: Whether 'train' and 'test' omit the images that have only boxes.
        flags_validation: Whether `VAL` marks 'val'. Otherwise it is the start of 'train'.
    """
    has_boxes = table.get_box_counts() > 0
    has_relations = has_boxes & (table.get_relation_counts() > 0)
    is_val = has_relations & (flags == (VAL if has_val_flag else TRAIN))
    if not has_val_flag:
        is_val &= is_val.cumsum() <= compute_validation_size(
            int(is_val.sum()), MAX_VALIDATION_IMAGES
        )
    if subset == 'val':
        return is_val
    is_usable = has_relations if require_relations else has_boxes
    return is_usable & ~is_val & (flags == (TEST if subset == 'test' else TRAIN))


def _sort_by_id(ids: dict[str, int]) -> list[str]:
    names = {index: name for name, index in ids.items() if index != 0}  # 0 is the background
    return [names[index] for index in range(1, len(names) + 1)]
