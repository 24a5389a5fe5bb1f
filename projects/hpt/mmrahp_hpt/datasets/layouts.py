"""Readers of the directory layouts of classification datasets."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from mmrahp.structures.photos import find_images
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, read_text

from ..benchmarks import Benchmark

# Metadata directories of archivers, file servers and Python.
IGNORED_DIRECTORIES = ('__MACOSX', '@eaDir', '__pycache__')


class Sample(NamedTuple):
    path: Path
    label: int


class SplitData(NamedTuple):
    """All class names in label order, and the samples of one split."""

    names: list[str]
    samples: list[Sample]


def list_subdirectories(directory: Path) -> list[Path]:
    """The sorted subdirectories, without hidden ones and ``IGNORED_DIRECTORIES``."""
    if not directory.is_dir():
        raise InputError(f'{directory}: no such directory')
    return sorted(
        path
        for path in directory.iterdir()
        if path.is_dir() and not path.name.startswith('.') and path.name not in IGNORED_DIRECTORIES
    )


def read_class_directories(root: Path) -> SplitData:
    """Read ``root``, which has one subdirectory of images per class."""
    directories = list_subdirectories(root)
    if not directories:
        raise InputError(f'{root}: expected one subdirectory of images per class, found none')
    seen: dict[str, Path] = {}
    for directory in directories:
        if (first := seen.setdefault(normalize_name(directory.name), directory)) != directory:
            raise InputError(f'{first} and {directory} name the same class; merge or rename them')
    return SplitData([directory.name for directory in directories], _list_samples(directories))


def _list_samples(directories: Sequence[Path]) -> list[Sample]:
    return [
        Sample(path, label)
        for label, directory in enumerate(directories)
        for path in find_images([directory])
    ]


def _read_lines(path: Path) -> list[tuple[int, str]]:
    lines = enumerate(map(str.strip, read_text(path).splitlines()), start=1)
    return [(line_number, line) for line_number, line in lines if line]


def _read_id_to_name(path: Path) -> dict[str, str]:
    """Read lines of an id and a class name, which may contain spaces."""
    names = {}
    for line_number, line in _read_lines(path):
        fields = line.split(maxsplit=1)
        if len(fields) < 2:
            raise InputError(
                f'{path}, line {line_number}: expected an id, a space and a class name'
            )
        names[fields[0]] = fields[1]
    return names


def _read_split_file(benchmark: Benchmark, directory: Path, split: str) -> SplitData:
    path = directory / f'split_zhou_{benchmark.title}.json'
    if not path.is_file():
        # A random split as a fallback would not be comparable with published results.
        raise InputError(f"{path}: no such file; it comes with CoOp's copy of the dataset")
    content = read_json(path)
    try:
        classes = {(int(label), str(name)) for rows in content.values() for _, label, name in rows}
        image_dir = directory / benchmark.image_dir
        samples = [Sample(image_dir / image, int(label)) for image, label, _ in content[split]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f'{path}: expected "train", "val" and "test", each a list of [image, label, name]'
        ) from error
    if sorted(label for label, _ in classes) != list(range(len(classes))):
        raise InputError(f'{path}: labels must count from 0 without gaps, each with one name')
    return SplitData([name for _, name in sorted(classes)], samples)


def _read_aircraft(benchmark: Benchmark, directory: Path, split: str) -> SplitData:
    names = [line for _, line in _read_lines(directory / 'variants.txt')]
    path = directory / f'images_variant_{split}.txt'
    samples = []
    for image, name in _read_id_to_name(path).items():
        if name not in names:
            raise InputError(f'{path}: the class {name!r} of {image} is not in variants.txt')
        samples.append(Sample(directory / benchmark.image_dir / f'{image}.jpg', names.index(name)))
    return SplitData(names, samples)


def _read_synsets(directory: Path, image_dir: Path) -> SplitData:
    classes = list_subdirectories(image_dir) if image_dir.is_dir() else []
    if not classes:
        cause = 'has no class directories' if image_dir.is_dir() else 'no such directory'
        raise InputError(
            f'{image_dir}: {cause}; the expected layout is '
            f'{image_dir.name}/<synset>/<image>, such as {image_dir.name}/n01440764/, '
            f"with {directory / 'classnames.txt'}. ImageNet's validation archive unpacks flat, so "
            "move each of its images into its synset's directory"
        )
    names = _read_id_to_name(directory / 'classnames.txt')
    if unnamed := [path for path in classes if path.name not in names]:
        raise InputError(f'{directory / "classnames.txt"}: it has no line for {unnamed[0]}')
    return SplitData([names[path.name] for path in classes], _list_samples(classes))


def _read_imagenet(benchmark: Benchmark, directory: Path, split: str) -> SplitData:
    # ImageNet's test labels are not public, so `val` is the test split.
    image_dir = directory / benchmark.image_dir / ('train' if split == 'train' else 'val')
    return _read_synsets(directory, image_dir)


def _read_synset_directories(benchmark: Benchmark, directory: Path, split: str) -> SplitData:
    return _read_synsets(directory, directory / benchmark.image_dir)


def _read_numbered_directories(benchmark: Benchmark, directory: Path, split: str) -> SplitData:
    names = list(_read_id_to_name(directory / 'classnames.txt').values())
    classes = [directory / benchmark.image_dir / str(label) for label in range(len(names))]
    return SplitData(names, _list_samples(classes))


LAYOUTS: dict[str, Callable[[Benchmark, Path, str], SplitData]] = {
    'split_file': _read_split_file,
    'aircraft': _read_aircraft,
    'imagenet': _read_imagenet,
    'synset_directories': _read_synset_directories,
    'numbered_directories': _read_numbered_directories,
}
