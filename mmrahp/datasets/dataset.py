"""The registered datasets: `SceneGraphDataset` for any format, and one type per format."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.dataset.base_dataset import force_full_init
from mmengine.logging import print_log

from mmrahp.datasets import filters
from mmrahp.datasets.formats.base import Reader
from mmrahp.datasets.formats.coco import CocoReader
from mmrahp.datasets.formats.detect import get_reader_class
from mmrahp.datasets.formats.gqa import GQAReader
from mmrahp.datasets.formats.graph_reader import GraphReader
from mmrahp.datasets.formats.json_lines import JsonLinesReader
from mmrahp.datasets.formats.open_images import OpenImagesCSVReader, OpenImagesReader
from mmrahp.datasets.formats.psg import PSGReader
from mmrahp.datasets.formats.vcoco import VCOCOReader
from mmrahp.datasets.formats.vg150 import VGReader
from mmrahp.datasets.formats.vrd import VRDReader
from mmrahp.datasets.formats.vsr import VSRReader
from mmrahp.datasets.table import AnnotationTable
from mmrahp.datasets.transforms import LoadPhoto
from mmrahp.datasets.validation import (
    ValidationReport,
    check_images,
    check_images_exist,
    format_findings,
)
from mmrahp.registry import DATASETS, TRANSFORMS
from mmrahp.structures.photos import read_image_size
from mmrahp.structures.splits import Split, apply_split, get_substitute_classes
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_data_dir

# Training verifies the annotated size of at most this many images; `mmrahp check` verifies all.
MAX_SIZE_CHECKS = 1000
# Relation models score every ordered pair of an image's objects.
MAX_OBJECTS = 1000


@DATASETS.register_module()
class SceneGraphDataset(BaseDataset):
    """The images of an annotation file that have relations, validated on initialization.

    Unless ``test_mode`` is set, novel labels and self-relations are removed. Label ids always
    index the whole vocabulary, which ``metainfo['vocabulary']`` holds.

    Args:
        ann_file: The annotation file, under ``data_root``.
        data_root: The dataset's directory: under ``$MMRAHP_DATA``, unless it is absolute or starts
            with ``./`` or ``../``.
        format: The name of a registered format. By default it is detected from the file.
        image_dir: The image directory under ``data_root``, if not the format's default.
        novel_predicates: A builtin split's name, or the novel names.
        novel_objects: The same for objects.
        overlapping_only: Train only on relations whose two boxes overlap.
        require_relations: With False, every image that has a box is kept, as for a detector.
        skip_bad: Skip missing images and invalid entries with a warning, instead of raising.
        pipeline: The transforms. Without ``LoadPhoto`` among them, no image is opened.
        indices: The number of images to keep from the start, or their indices.
        **options: The other attributes of the format's reader, such as ``only``.
    """

    READER: ClassVar[type[Reader] | None] = None

    table: AnnotationTable

    def __init__(
        self,
        ann_file: str = '',
        data_root: str = '',
        *,
        format: str | None = None,
        image_dir: str | None = None,
        novel_predicates: Split | None = None,
        novel_objects: Split | None = None,
        overlapping_only: bool = False,
        require_relations: bool = True,
        skip_bad: bool = False,
        pipeline: Sequence[dict | Callable] = (),
        indices: int | Sequence[int] | None = None,
        test_mode: bool = False,
        lazy_init: bool = False,
        **options: Any,
    ) -> None:
        reader_class = None if format else self.READER
        root = _resolve_root(str(data_root), reader_class)
        reader_class = reader_class or get_reader_class(root / ann_file, format)
        if unknown := options.keys() - {field.name for field in fields(reader_class)}:
            raise InputError(f'{type(self).__name__} has no option {", ".join(sorted(unknown))}')
        self.reader = reader_class(
            path=root / ann_file,
            image_dir=None if image_dir is None else root / image_dir,
            require_relations=require_relations,
            **options,
        )
        self.vocabulary = apply_split(
            self.reader.vocabulary,
            self._resolve_split(novel_predicates),
            self._resolve_split(novel_objects),
            strict=True,
        )
        self.substitute_classes = get_substitute_classes(novel_objects)
        self.overlapping_only, self.skip_bad = overlapping_only, skip_bad
        super().__init__(
            metainfo={'vocabulary': self.vocabulary.to_dict()},
            indices=indices,
            serialize_data=False,  # The table already consists of flat arrays.
            pipeline=[TRANSFORMS.build(t) if isinstance(t, dict) else t for t in pipeline],
            test_mode=test_mode,
            lazy_init=lazy_init,
        )

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        self._check_vocabulary()
        report, source = ValidationReport(), str(self.reader.path)
        table = self._apply_filters(replace(self.reader.read(report), vocabulary=self.vocabulary))
        require_relations = self.reader.require_relations
        counts = table.get_relation_counts() if require_relations else table.get_box_counts()
        # An image that has only negative relations still counts towards mAP and AUC.
        rows = np.flatnonzero(counts + table.get_negative_counts() * self.test_mode)
        if isinstance(self._indices, int):
            rows = rows[: self._indices] if self._indices >= 0 else rows[self._indices :]
        elif self._indices is not None:
            rows = rows[list(self._indices)]
        table = table.select_images(np.isin(np.arange(len(table)), rows))
        rows = np.unique(rows, return_inverse=True)[1]
        box_counts = table.get_box_counts()
        is_usable = (box_counts <= MAX_OBJECTS) | (not require_relations)
        report.errors += [
            f'{source}, {location}: {count:,} objects, over the limit of {MAX_OBJECTS:,}'
            for location, count in zip(table.locations[~is_usable], box_counts[~is_usable].tolist())
        ]
        if self._loads_images():
            is_usable &= check_images_exist(table, source, report, self.reader.describe_layout())
        if not is_usable.all():
            table = table.select_images(is_usable)
            rows = (is_usable.cumsum() - 1)[rows[is_usable[rows]]]
        if self.skip_bad and report.errors and len(table):
            print_log(f'Skipped: {format_findings(report.errors)}', 'current', logging.WARNING)
            report.errors.clear()
        report.raise_errors()
        if not len(table):
            mode = 'test' if self.test_mode else 'train'
            required = 'a relation' if require_relations else 'a box'
            raise InputError(f'{source}: no image has {required} to {mode} on')
        # MMEngine's subsets select from `data_list`, which here holds rows of the table.
        self.table, self.data_list = table, rows
        self._check_sizes(report)
        self._fully_initialized: bool = True

    @force_full_init
    def get_data_info(self, idx: int) -> dict[str, Any]:
        """Return the input of the pipeline; ``transforms`` describes its keys."""
        row = int(self.data_list[idx])
        annotation = self.table[row]
        return {
            'sample_idx': idx % len(self),
            'img_id': row,
            'img_path': annotation.image,
            'ori_shape': annotation.size[::-1],
            'img_shape': annotation.size[::-1],
            'scale_factor': (1.0, 1.0),
            'flip': False,
            'ori_bboxes': annotation.boxes,
            'bboxes': annotation.boxes.copy(),
            'labels': annotation.labels,
            'relations': annotation.relations,
            'negative_relations': annotation.negative_relations,
            'vocabulary': self.vocabulary,
        }

    def get_cat_ids(self, idx: int) -> list[int]:
        """Return the image's predicate ids, for MMEngine's ``ClassBalancedDataset``."""
        return self.get_data_info(idx)['relations'][:, 2].tolist()

    def _copy_without_annotation(self, memo: dict | None = None) -> SceneGraphDataset:
        # A subset shares the table, which is never modified.
        return super()._copy_without_annotation({**(memo or {}), id(self.table): self.table})

    def _check_vocabulary(self) -> None:
        reader = self.reader
        # Names gathered from each file would give training and validation different ids.
        if isinstance(reader, GraphReader) and not (reader.objects and reader.predicates):
            raise InputError(
                f'{reader.path}: put objects.txt and predicates.txt beside it, with one name per '
                'line, or set `objects` and `predicates` in the config'
            )
        if reader.require_relations and not self.vocabulary.predicates:
            raise InputError(
                f'{reader.path}: has boxes but no predicates; to train a detector on it, set '
                'require_relations=False'
            )

    def _resolve_split(self, split: Split | None) -> Split | None:
        is_file = isinstance(split, str) and self.reader.resolve_path(split) != Path(split)
        return self.reader.resolve_path(str(split)) if is_file else split

    def _apply_filters(self, table: AnnotationTable) -> AnnotationTable:
        if self.test_mode:
            return table
        table = filters.remove_self_relations(
            filters.remove_novel_labels(table, self.substitute_classes)
        )
        return filters.select_overlapping_relations(table) if self.overlapping_only else table

    def _loads_images(self) -> bool:
        return any(isinstance(transform, LoadPhoto) for transform in self.pipeline.transforms)

    def _check_sizes(self, report: ValidationReport) -> None:
        table, source = self.table, str(self.reader.path)
        if self._loads_images():
            step = -(-len(table) // MAX_SIZE_CHECKS)
            check_images(table, source, range(0, len(table), step), read_image_size, report)
        report.errors += [
            f'{source}, {table.locations[index]}: the size of {table.get_image_path(index)} '
            'is not given, and the image cannot be read'
            for index in np.flatnonzero(~table.sizes.all(axis=1)).tolist()
        ]
        report.raise_errors()
        if report.warnings:
            print_log(format_findings(report.warnings), 'current', logging.WARNING)


def _resolve_root(data_root: str, reader_class: type[Reader] | None) -> Path:
    is_cwd_relative = data_root.split('/')[0] in ('.', '..')
    root = Path(data_root) if is_cwd_relative else get_data_dir() / Path(data_root).expanduser()
    if not root.is_dir():
        raise InputError(
            f'{root}: no such directory (data_root={data_root!r}); put the dataset there, or set '
            'MMRAHP_DATA to the directory that holds the datasets'
            f'{reader_class.describe_layout() if reader_class else ""}'
        )
    return root


@DATASETS.register_module()
class JsonLinesDataset(SceneGraphDataset):
    """Scene-graph JSON Lines, with lists of its objects and predicates."""

    READER = JsonLinesReader


@DATASETS.register_module()
class VRDDataset(SceneGraphDataset):
    """Visual Relationship Detection."""

    READER = VRDReader


@DATASETS.register_module()
class VGDataset(SceneGraphDataset):
    """Visual Genome in the VG150 layout."""

    READER = VGReader


@DATASETS.register_module()
class OpenImagesDataset(SceneGraphDataset):
    """Open Images v6 as PySGG prepared it."""

    READER = OpenImagesReader


@DATASETS.register_module()
class OpenImagesCSVDataset(SceneGraphDataset):
    """Open Images' own CSV files."""

    READER = OpenImagesCSVReader


@DATASETS.register_module()
class GQADataset(SceneGraphDataset):
    """GQA's scene graphs."""

    READER = GQAReader


@DATASETS.register_module()
class CocoRelationDataset(SceneGraphDataset):
    """COCO with relations."""

    READER = CocoReader


@DATASETS.register_module()
class PSGDataset(SceneGraphDataset):
    """The Panoptic Scene Graph dataset, by its boxes."""

    READER = PSGReader


@DATASETS.register_module()
class VCOCODataset(SceneGraphDataset):
    """V-COCO's human-object interactions, with negative relations."""

    READER = VCOCOReader


@DATASETS.register_module()
class VSRDataset(SceneGraphDataset):
    """Visual Spatial Reasoning's statements on COCO's boxes, with negative relations."""

    READER = VSRReader
