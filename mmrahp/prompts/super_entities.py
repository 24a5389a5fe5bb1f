"""Super-entity maps: reading and validating them, and assigning class names to them."""

# Some names are imported for type checkers alone, so inspect.signature() must not evaluate them.
from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrahp.structures.names import clean_names
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json

if TYPE_CHECKING:
    from mmrahp.encoders.base import VisionLanguageEncoder

DATA_DIR = Path(__file__).parent / 'data'
BUILTIN_MAPS = ('coarse', 'vg30', 'oiv6', 'person_object')
MAX_SUPER_ENTITIES = 256
MAX_TRIPLETS = 1_200_000

SuperEntityMap = dict[str, list[str]]
"""Maps each super entity, in order, to its class names. A list may be empty."""

# The keys under which a bank, or a file of the reference implementation, stores the map.
_WRAPPER_KEYS = ('entity_to_superclass', 'super_entities', 'super_ent_cate', 'super_obj')


def read_super_entity_map(
    source: str | os.PathLike | Mapping[str, Iterable[str]],
) -> SuperEntityMap:
    """Read a builtin map, a JSON file or a mapping. The caller may modify the result.

    A file holds ``{super entity: [objects]}``, ``{object: super entity}`` or a list of super
    entities, at the top level or under one of ``_WRAPPER_KEYS``.
    """
    if isinstance(source, Mapping):
        return parse_super_entity_map(source, 'super_entities')
    if source in BUILTIN_MAPS:
        return {name: list(members) for name, members in _read_builtin_map(source).items()}
    if not os.path.exists(source):
        raise InputError(f'{source}: no such file, nor a builtin map ({", ".join(BUILTIN_MAPS)})')
    return _read_map_file(Path(source))


@cache
def _read_builtin_map(name: str) -> SuperEntityMap:
    if name == 'person_object':
        coarse = dict(_read_builtin_map('coarse'))
        return dict(
            person=coarse.pop('person'), object=[n for names in coarse.values() for n in names]
        )
    return _read_map_file(DATA_DIR / f'{name}.json')


def _read_map_file(path: Path) -> SuperEntityMap:
    content = read_json(path)
    if isinstance(content, dict):
        if 'cluster_entity_groups' in content and 'entity_to_superclass' not in content:
            raise InputError(f'{path}: its clusters are numbered; pass the file that names them')
        content = next((content[key] for key in _WRAPPER_KEYS if key in content), content)
    return parse_super_entity_map(content, str(path))


def parse_super_entity_map(content: object, source: str) -> SuperEntityMap:
    """Validate a map and merge spellings of one super entity. No class may be in two."""
    super_entity_map: SuperEntityMap = {}
    spellings: dict[str, str] = {}
    assigned: dict[str, str] = {}
    for raw_name, raw_members in _list_entries(content, source):
        [name] = clean_names([raw_name], f'{source}, a super entity')
        name = spellings.setdefault(normalize_name(name), name)
        members = super_entity_map.setdefault(name, [])
        if len(super_entity_map) > MAX_SUPER_ENTITIES:
            raise InputError(f'{source}: more than {MAX_SUPER_ENTITIES} super entities, the limit')
        for member in clean_names(raw_members, f'{source}, {name!r}') if raw_members else ():
            key = normalize_name(member)
            if key not in assigned:
                assigned[key] = name
                members.append(member)
            elif assigned[key] != name:
                raise InputError(f'{source}: {member!r} is in both {assigned[key]!r} and {name!r}')
    if not super_entity_map:
        raise InputError(f'{source}: contains no super entities')
    return super_entity_map


def assign_super_entities(
    names: Iterable[str],
    super_entity_map: SuperEntityMap,
    encoder: VisionLanguageEncoder | Mapping[str, Any],
) -> dict[str, str]:
    """Map class names to super entities. An unlisted name takes that of its nearest neighbors.

    Args:
        encoder: An encoder, or the config of one. A config is built on the CPU, and only for an
            unlisted name, so listed names do not import torch.
    """
    labels = _invert_map(tuple((key, tuple(members)) for key, members in super_entity_map.items()))
    keys = {name: normalize_name(name) for name in names}
    if unlisted := sorted({key for key in keys.values() if key not in labels}):
        from mmrahp.encoders.base import build_encoder
        from mmrahp.prompts.neighbors import classify_by_neighbors

        encoder = build_encoder(encoder) if isinstance(encoder, Mapping) else encoder
        labels = labels | dict(zip(unlisted, classify_by_neighbors(unlisted, labels, encoder)))
    return {name: labels[key] for name, key in keys.items()}


@lru_cache(maxsize=8)
def _invert_map(entries: tuple[tuple[str, tuple[str, ...]], ...]) -> dict[str, str]:
    """Map each normalized name to its super entity. The result is shared: do not modify it."""
    labels = {normalize_name(name): name for name, _ in entries}
    labels.update((normalize_name(member), name) for name, members in entries for member in members)
    return labels


def check_triplet_count(predicate_count: int, pair_count: int, source: Path | None = None) -> None:
    if predicate_count * pair_count > MAX_TRIPLETS:
        prefix = f'{source}: ' if source else ''
        raise InputError(
            f'{prefix}{predicate_count:,} predicates and {pair_count:,} super pairs make more than '
            f'{MAX_TRIPLETS:,} triplets, the limit; use fewer super entities'
        )


def _list_entries(content: object, source: str) -> list[tuple[object, Iterable[object]]]:
    if isinstance(content, list | tuple):
        return [(name, ()) for name in content]
    if isinstance(content, Mapping):
        if all(isinstance(value, list | tuple) for value in content.values()):
            return list(content.items())
        if all(isinstance(value, str) for value in content.values()):
            return [(name, [member]) for member, name in content.items()]
    raise InputError(
        f'{source}: expected super entities with their objects, as {{"pets": ["cat", "dog"]}}'
    )
