"""Locate images whose paths an annotation file gives partially or for another machine."""

import os
from collections.abc import Sequence
from pathlib import Path

# Visual Genome's two archives, images.zip and images2.zip, unpack to these.
VG_DIRECTORIES = ('VG_100K', 'VG_100K_2')
_VG_PARENTS = ('', 'images', 'images2')


def find_image(reference: str, directory: str) -> str | None:
    """Return the longest trailing part of a path that names a file under ``directory``."""
    parts = [
        part for part in reference.replace('\\', '/').split('/') if part not in ('', '.', '..')
    ]
    candidates = ('/'.join(parts[start:]) for start in range(len(parts)))
    return next((path for path in candidates if os.path.isfile(f'{directory}/{path}')), None)


def list_vg_directories(root: Path) -> list[str]:
    """Return the subdirectories of ``root`` that may hold Visual Genome's images."""
    names = [os.path.join(parent, name) for parent in _VG_PARENTS for name in VG_DIRECTORIES]
    return [name for name in (*names, *_VG_PARENTS[1:]) if (root / name).is_dir()]


def locate_vg_images(root: Path, default_paths: Sequence[str]) -> list[str]:
    """Return each image's path under ``root``, whether the archives were merged or not."""
    directory_by_name: dict[str, str] = {}
    if root.is_dir():
        for directory in reversed(['', *list_vg_directories(root)]):
            directory_by_name.update(dict.fromkeys(os.listdir(root / directory), directory))
    paths = []
    for path in default_paths:
        name = path.rpartition('/')[2]
        is_found = name in directory_by_name
        paths.append(os.path.join(directory_by_name[name], name) if is_found else path)
    return paths
