"""Match a prediction's image path to a ground-truth image."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from mmrahp.utils.errors import InputError


class ImageIndex:
    """Looks images up by resolved path, or else by the longest common path suffix.

    So predictions still match after either file has moved, or when they come from another machine.
    """

    def __init__(self, images: Sequence[str]) -> None:
        self._resolve_directory = cache(os.path.realpath)
        self._paths = [self._resolve_path(image) for image in images]
        self._by_path = {path: index for index, path in enumerate(self._paths)}
        self._by_suffix: dict[int, dict[str, list[int]]] = {}

    def find_duplicates(self) -> list[tuple[int, int]]:
        """Pairs of indices that have the same path."""
        pairs = ((index, self._by_path[path]) for index, path in enumerate(self._paths))
        return [(index, last_index) for index, last_index in pairs if index != last_index]

    def find_image(self, image: str) -> tuple[int, float] | None:
        """The image's index and the number of equal path components (infinite for equal paths).

        Raises:
            InputError: Several images match equally well.
        """
        path = self._resolve_path(image)
        if path in self._by_path:
            return self._by_path[path], float('inf')
        indices: list[int] = []
        depth = 0
        while candidates := self._find_by_suffix(path, depth + 1):
            indices, depth = candidates, depth + 1
        indices = [index for index in indices if not _differ_in_size(path, self._paths[index])]
        if len(indices) > 1:
            first, second = (self._paths[index] for index in indices[:2])
            raise InputError(f'{image} matches both {first} and {second}; include its directory')
        return (indices[0], depth) if indices else None

    def _find_by_suffix(self, path: str, depth: int) -> list[int]:
        if depth not in self._by_suffix:
            self._by_suffix[depth] = defaultdict(list)
            for index, gt_path in enumerate(self._paths):
                self._by_suffix[depth][_get_suffix(gt_path, depth)].append(index)
        return self._by_suffix[depth].get(_get_suffix(path, depth), [])

    def _resolve_path(self, image: str) -> str:
        directory, file_name = os.path.split(image)
        return os.path.join(self._resolve_directory(directory), file_name)


def _get_suffix(path: str, depth: int) -> str:
    return os.sep.join(path.split(os.sep)[-depth:])


def _differ_in_size(first_path: str, second_path: str) -> bool:
    try:
        return os.path.getsize(first_path) != os.path.getsize(second_path)
    except OSError:
        return False
