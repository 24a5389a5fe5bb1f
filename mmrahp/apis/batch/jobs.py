"""Turn the inputs of a run into one job for each line of its output."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.graphs import read_located_graphs
from mmrahp.structures.graph import SceneGraph, SceneObject, is_outside_image
from mmrahp.structures.photos import find_images
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES

GRAPH_SUFFIXES = (*JSON_LINES_SUFFIXES, '.json', '.h5', '.hdf5', '.csv', '.tsv', '.yaml', '.yml')
VISUALIZATION_SUFFIX = '.graph.jpg'


@dataclass(frozen=True)
class Job:
    """The input of one output line. ``origin`` is the file and line of ``input_graph``."""

    image_path: Path
    input_graph: SceneGraph | None = None
    origin: str = ''
    visualization_path: Path | None = None

    def get_clipped_objects(self, size: tuple[int, int]) -> list[SceneObject] | None:
        """Return the input objects, if any, clipped to ``size`` (width, height)."""
        if self.input_graph is None:
            return None
        width, height = size
        input_size = self.input_graph.width, self.input_graph.height
        if input_size not in (size, (0, 0)):
            raise InputError(
                f'{self.origin}: the boxes are for {input_size[0]}x{input_size[1]} pixels, '
                f'but {self.image_path} is {width}x{height} when upright'
            )
        clipped = []
        for index, item in enumerate(self.input_graph.objects):
            x1, y1, x2, y2 = item.box
            if is_outside_image(item.box, size):
                raise InputError(
                    f'{self.origin}: the box of object {index}, {list(item.box)}, is entirely '
                    f'outside {self.image_path}, which is {width}x{height}'
                )
            box = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
            clipped.append(replace(item, box=box))
        return clipped


class Jobs:
    """The jobs of a run, in order.

    JSON Lines files are read once at the start, to report an invalid line before the model runs,
    and again during iteration, so that only the image paths stay in memory.

    Args:
        reader_options: For the annotation files. With a 'format', every input is a dataset.
    """

    def __init__(
        self,
        inputs: Sequence[Path],
        visualization_directory: Path | None,
        reader_options: Mapping[str, Any],
    ) -> None:
        self._sources: list[tuple[Path, bool]] = []
        self._reader_options = reader_options
        self._datasets: dict[Path, list[tuple[str, SceneGraph]]] = {}
        visited: set[str] = set()
        for path in inputs:
            has_boxes = path.suffix.lower() in GRAPH_SUFFIXES and not path.is_dir()
            has_boxes |= 'format' in reader_options
            sources = (
                [path]
                if has_boxes
                else find_images([path], excluded_directory=visualization_directory)
            )
            for source in sources:
                is_visualization = source != path and source.name.endswith(VISUALIZATION_SUFFIX)
                if not is_visualization and os.path.abspath(source) not in visited:
                    visited.add(os.path.abspath(source))
                    self._sources.append((source, has_boxes))
        if reader_options and not any(has_boxes for _, has_boxes in self._sources):
            raise InputError(
                f'{inputs[0]}: is read as images, to which dataset options do not apply; '
                "name an annotation file, or the directory's format with --from"
            )
        self.image_paths = [job.image_path for job in self]
        if not self.image_paths:
            raise InputError(f'{inputs[0]}: contains no images')

    def __iter__(self) -> Iterator[Job]:
        for source, has_boxes in self._sources:
            if not has_boxes:
                yield Job(source)
                continue
            for location, graph in self._read_graphs(source):
                origin = f'{source}, {location}'
                if not graph.image:
                    raise InputError(f'{origin}: "image" is missing')
                yield Job(Path(graph.image), graph, origin)

    def _read_graphs(self, path: Path) -> Iterable[tuple[str, SceneGraph]]:
        options = self._reader_options
        if path.suffix.lower() in JSON_LINES_SUFFIXES:
            if not options:
                return read_located_graphs(path, require_labels=False)
            options = {'format': 'jsonl', **options}  # The streaming reader takes no options.
        if path not in self._datasets:  # A dataset is parsed whole, so only once.
            graphs = read_located_graphs(path, options, require_labels=False)
            self._datasets[path] = [(key, replace(graph, relations=[])) for key, graph in graphs]
        return self._datasets[path]


def assign_visualization_paths(
    images: Sequence[Path],
    directory: Path,
    reserved_images: Sequence[Path] = (),
    suffix: str = VISUALIZATION_SUFFIX,
) -> list[Path]:
    """Mirror the images' directories below their common one, numbering names that collide.

    Args:
        reserved_images: Images that an earlier run drew, whose paths are not reused.
    """
    stems = [os.path.splitext(os.path.abspath(image))[0] for image in (*reserved_images, *images)]
    common_directory = os.path.commonpath([os.path.dirname(stem) for stem in stems])
    used_names: set[str] = set()
    last_numbers: dict[str, int] = defaultdict(lambda: 1)
    paths = []
    for stem in stems:
        name = base_name = os.path.relpath(stem, common_directory)
        while name.casefold() in used_names:  # some file systems ignore letter case
            last_numbers[base_name.casefold()] += 1
            name = f'{base_name}-{last_numbers[base_name.casefold()]}'
        used_names.add(name.casefold())
        paths.append(directory / (name + suffix))
    return paths[len(reserved_images) :]
