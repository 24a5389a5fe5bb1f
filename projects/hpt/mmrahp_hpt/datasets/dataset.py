"""Labeled images for few-shot classification."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import BatchSampler, Dataset, get_worker_info

from mmrahp.registry import DATASETS, TRANSFORMS
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_data_dir

from ..benchmarks import VARIANTS, get_benchmark
from ..language.knowledge import DEFAULT_TEMPLATE, ClassSet
from .layouts import LAYOUTS, Sample, SplitData, list_subdirectories, read_class_directories

SPLITS = ('train', 'val', 'test')
TEST_RATIO = 0.2


def sample_shots(samples: Sequence[Sample], shots: int | None, seed: int) -> list[Sample]:
    """Sample at most ``shots`` images per class, as CoOp does; None keeps all."""
    if shots is None:
        return list(samples)
    if shots < 1:
        raise InputError(f'shots must be at least 1, not {shots}')
    generator = random.Random(seed)
    return [
        sample
        for group in _group_by_class(samples)
        for sample in (generator.sample(group, shots) if len(group) >= shots else group)
    ]


def _group_by_class(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label].append(sample)
    return list(groups.values())


def select_class_subset(data: SplitData, subset: str) -> SplitData:
    """All classes, the first half (``'base'``) or the rest (``'new'``), relabeled from 0."""
    count, middle = len(data.names), math.ceil(len(data.names) / 2)
    ranges = dict(all=range(count), base=range(middle), new=range(middle, count))
    if subset not in ranges:
        raise InputError(f'the subset {subset!r} is not one of {", ".join(ranges)}')
    labels = ranges[subset]
    samples = [
        Sample(path, label - labels.start) for path, label in data.samples if label in labels
    ]
    return SplitData([data.names[label] for label in labels], samples)


class SeededIndex(int):
    """An index with the seed of its augmentation, for a worker, which does not know the epoch."""

    seed: int


class LabeledImageDataset(Dataset):
    """Yields ``dict(inputs=uint8 RGB [3, H, W], labels=int)``.

    Args:
        samples: The images, which must exist.
        classes: The classes that the labels index.
        view: The config of the transform from a path to a tensor.
    """

    def __init__(self, samples: list[Sample], classes: ClassSet, view: dict) -> None:
        if missing := [sample.path for sample in samples if not sample.path.is_file()]:
            raise InputError(f'{missing[0]}: no such image ({len(missing)} are missing)')
        self.samples, self.classes = samples, classes
        self.transform = TRANSFORMS.build(view)
        self.metainfo = dict(classes=classes.names)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.samples[index]
        if isinstance(index, SeededIndex) and get_worker_info():
            torch.default_generator.manual_seed(index.seed)
        return dict(inputs=self.transform(path), labels=label)


@DATASETS.register_module()
class BenchmarkDataset(LabeledImageDataset):
    """A dataset of ``benchmarks.py``, under ``$MMRAHP_DATA`` with its language data.

    Args:
        name: CoOp's name for it, such as ``'eurosat'``.
        split: ``'train'``, ``'val'`` or ``'test'``.
        view: The config of the transform from a path to a tensor.
        subset: ``'all'``, ``'base'`` or ``'new'`` classes.
        shots: The maximum number of images per class; None keeps all.
        seed: Seeds the sampling of ``shots``.
    """

    def __init__(
        self,
        name: str,
        split: str,
        view: dict,
        subset: str = 'all',
        shots: int | None = None,
        seed: int = 1,
    ) -> None:
        benchmark = get_benchmark(name)
        if split not in (splits := ('test',) if name in VARIANTS else SPLITS):
            raise InputError(f'{name} has no split {split!r}, only {", ".join(splits)}')
        directory = get_data_dir() / benchmark.directory
        if not directory.is_dir():
            raise InputError(f'{directory}: no such directory; set MMRAHP_DATA to the data root')
        names, samples = LAYOUTS[benchmark.layout](benchmark, directory, split)
        # The reference implementation samples shots before it splits the classes.
        names, samples = select_class_subset(
            SplitData(names, sample_shots(samples, shots, seed)), subset
        )
        if not samples:
            raise InputError(f'{directory}: the {split} split has no image of {subset} classes')
        language = get_data_dir() / 'gpt_data' / 'description' / f'{benchmark.title}.json'
        super().__init__(samples, ClassSet(names, benchmark.template, language), view)


@DATASETS.register_module()
class ClassFolders(LabeledImageDataset):
    """A custom dataset with one subdirectory of images per class.

    The class directories may be inside ``train/``, and ``test/`` or ``val/``. Otherwise 20% of each
    class forms the test split, independently of ``seed``.

    Args:
        root: The dataset directory.
        split: ``'train'`` or ``'test'``.
        view: The config of the transform from a path to a tensor.
        shots: The maximum number of images per class; None keeps all.
        seed: Seeds the sampling of ``shots``.
        template: Zero-shot CLIP's prompt template.
        language: The path of language data for the classes, or None.
    """

    def __init__(
        self,
        root: str,
        split: str,
        view: dict,
        shots: int | None = None,
        seed: int = 1,
        template: str = DEFAULT_TEMPLATE,
        language: str | None = None,
    ) -> None:
        if split not in ('train', 'test'):
            raise InputError(f'ClassFolders has no split {split!r}, only train and test')
        names, train, test = read_custom_splits(Path(root))
        if len(names) < 2:
            raise InputError(f'{root}: expected at least two class directories, found {names}')
        if not test:
            raise InputError(f'{root}: the test split is empty; a class needs at least two images')
        samples = sample_shots(train if split == 'train' else test, shots, seed)
        super().__init__(samples, ClassSet(names, template, language), view)


def read_custom_splits(root: Path) -> tuple[list[str], list[Sample], list[Sample]]:
    """The class names, training samples and test samples of :class:`ClassFolders`."""
    directories = {directory.name.lower(): directory for directory in list_subdirectories(root)}
    train_dir, test_dir = (
        next((directories[name] for name in names if name in directories), None)
        for names in (('train', 'training'), ('test', 'testing', 'val', 'valid', 'validation'))
    )
    # A directory 'train' without subdirectories is a class, like 'bus' or 'tram'.
    if train_dir is None or not list_subdirectories(train_dir):
        train_dir, test_dir = root, None
    names, samples = read_class_directories(train_dir)
    if test_dir is None:
        return names, *_split_train_test(samples)
    labels = {normalize_name(name): label for label, name in enumerate(names)}
    test_names, test = read_class_directories(test_dir)
    if unknown := [name for name in test_names if normalize_name(name) not in labels]:
        raise InputError(f'{test_dir / unknown[0]}: there is no such class in {train_dir}')
    return names, samples, [Sample(path, labels[normalize_name(test_names[i])]) for path, i in test]


def _split_train_test(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    train, test, generator = [], [], random.Random(0)
    for group in _group_by_class(samples):
        generator.shuffle(group)
        count = min(math.ceil(len(group) * TEST_RATIO), len(group) - 1)
        test += group[:count]
        train += group[count:]
    return train, test


@DATA_SAMPLERS.register_module()
class FullBatchSampler(BatchSampler):
    """Drops an incomplete last batch, unless it is the only one. It yields ``SeededIndex``."""

    def __init__(self, sampler: Any, batch_size: int) -> None:
        super().__init__(sampler, batch_size, drop_last=len(sampler) >= batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        entropy = [getattr(self.sampler, name, 0) for name in ('seed', 'epoch')]
        for batch in super().__iter__():
            indices = list(map(SeededIndex, batch))
            for index in indices:
                index.seed = int(np.random.SeedSequence([*entropy, index]).generate_state(1)[0])
            yield list(indices)
