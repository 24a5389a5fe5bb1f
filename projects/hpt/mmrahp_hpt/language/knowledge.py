"""Class descriptions and their graphs, in the file format of HPT's reference implementation.

``description/NAME.json`` maps a class to sentences. ``structure/NAME.json`` maps it to one graph
for each sentence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json

ENTITIES = 'Entities'
ATTRIBUTES = 'Attributes'
ENTITY_RELATIONS = 'Entity-to-Entity Relationships'
ATTRIBUTE_RELATIONS = 'Entity-to-Attribute Relationships'
SUBDIRECTORIES = ('description', 'structure')

DEFAULT_TEMPLATE = 'a photo of a {}.'
FALLBACK_TEMPLATES = (
    'a photo of the {}.',
    'a close-up photo of a {}.',
    'a good photo of a {}.',
    'a picture that shows a {}.',
)


@dataclass(frozen=True)
class Description:
    """One sentence about a class, and its graph. A relation is a pair of phrases."""

    text: str
    entities: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    entity_relations: tuple[tuple[str, str], ...] = ()
    attribute_relations: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: Any, graph: Any) -> Description:
        """Parse a description and its LLM-generated graph.

        Keys may have any letter case, unknown ones are ignored, a missing list is empty, and a
        relation without two string endpoints is dropped.

        Raises:
            ValueError: ``text`` is not a non-empty string, or ``graph`` is malformed.
        """
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f'a description must be text, not {text!r:.40}')
        if not isinstance(graph, dict) or ENTITIES.lower() not in _normalize_keys(graph):
            raise ValueError(f'a structure must be an object with the key "{ENTITIES}"')
        return cls(
            _normalize_whitespace(text),
            _parse_phrases(graph, ENTITIES),
            _parse_phrases(graph, ATTRIBUTES),
            _parse_relations(graph, ENTITY_RELATIONS, 'entity1', 'entity2'),
            _parse_relations(graph, ATTRIBUTE_RELATIONS, 'entity', 'attribute'),
        )


def _normalize_whitespace(text: str) -> str:
    return ' '.join(text.split())


def _normalize_keys(entry: dict) -> dict:
    return {key.strip().lower(): value for key, value in entry.items()}


def _get_list(graph: dict, key: str) -> list:
    items = _normalize_keys(graph).get(key.lower()) or []
    if not isinstance(items, list):
        raise ValueError(f'"{key}" must be a list, not {items!r:.40}')
    return items


def _parse_phrases(graph: dict, key: str) -> tuple[str, ...]:
    items = _get_list(graph, key)
    for item in items:
        if not isinstance(item, str | int | float):
            raise ValueError(f'"{key}" must list strings, not {item!r:.40}')
    return tuple(_normalize_whitespace(str(item)) for item in items)


def _parse_relations(graph: dict, key: str, first: str, second: str) -> tuple[tuple[str, str], ...]:
    relations = [_normalize_keys(item) for item in _get_list(graph, key) if isinstance(item, dict)]
    return tuple(
        (_normalize_whitespace(relation[first]), _normalize_whitespace(relation[second]))
        for relation in relations
        if isinstance(relation.get(first), str) and isinstance(relation.get(second), str)
    )


class Language:
    """The descriptions of classes, by name.

    Args:
        descriptions: The content of a description file.
        structures: The content of a structure file.
        source: Their origin, for error messages.
    """

    def __init__(self, descriptions: Mapping, structures: Mapping, source: str) -> None:
        self.descriptions, self.structures, self.source = descriptions, structures, source
        self._stored_names = {
            normalize_name(name): name for name in descriptions if name in structures
        }

    @classmethod
    def read(cls, path: str | Path) -> Language:
        """Read the pair of files that :func:`find_language_files` finds."""
        files = find_language_files(path)
        return cls(read_language_file(files[0]), read_language_file(files[1]), str(files[0]))

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._stored_names

    def get_descriptions(self, name: str, count: int) -> list[Description]:
        """The first ``count`` descriptions of a class."""
        # An exact match comes first: two classes may differ in letter case alone.
        is_exact = name in self.descriptions and name in self.structures
        key = name if is_exact else self._stored_names[normalize_name(name)]
        texts, graphs = self.descriptions[key], self.structures[key]
        try:
            if not all(
                isinstance(items, list) and len(items) >= count for items in (texts, graphs)
            ):
                raise ValueError(f'needs a list of {count} descriptions and one of {count} graphs')
            return [Description.parse(*pair) for pair in zip(texts[:count], graphs)]
        except ValueError as error:
            raise InputError(f'{self.source} and its structure file, {key!r}: {error}') from error


def read_language_file(file: Path) -> dict[str, Any]:
    content = read_json(file)
    if not isinstance(content, dict):
        raise InputError(f'{file}: expected a JSON object whose keys are class names')
    return content


def find_language_files(path: str | Path) -> tuple[Path, Path]:
    """The description and structure files, from either one or a directory with one pair."""
    path = Path(path)
    if path.is_dir():
        candidates = sorted((path / SUBDIRECTORIES[0]).glob('[!.]*.json'))
        if len(candidates) != 1:
            raise InputError(
                f'{path}: found {len(candidates)} files description/NAME.json; pass the path of one'
            )
        path = candidates[0]
    if path.parent.name not in SUBDIRECTORIES:
        raise InputError(f'{path}: expected DIRECTORY or DIRECTORY/description/NAME.json')
    description, structure = (path.parent.parent / name / path.name for name in SUBDIRECTORIES)
    return description, structure


@dataclass(frozen=True, eq=False)
class ClassSet:
    """The vocabulary of a classifier.

    Attributes:
        names: In label order, with spaces for underscores.
        template: Zero-shot CLIP's prompt template, with ``{}`` for the name.
        language: Language data or its path. If None, the descriptions are fallback templates.
    """

    names: Sequence[str]
    template: str = DEFAULT_TEMPLATE
    language: Language | str | Path | None = None

    def __post_init__(self) -> None:
        if '{}' not in self.template:
            raise InputError(f'the template {self.template!r} needs {{}} for the class name')
        object.__setattr__(self, 'names', tuple(name.replace('_', ' ') for name in self.names))

    def format_prompts(self) -> list[str]:
        """Zero-shot CLIP's prompt for each class."""
        return [self.template.replace('{}', name) for name in self.names]

    def get_descriptions(self, count: int) -> list[list[Description]]:
        """``count`` descriptions of each class."""
        if self.language is None:
            templates = list(islice(cycle([self.template, *FALLBACK_TEMPLATES]), count))
            return [
                [Description(template.replace('{}', name), (name,)) for template in templates]
                for name in self.names
            ]
        language = self.language
        if not isinstance(language, Language):
            language = Language.read(language)
        if missing := [name for name in self.names if name not in language]:
            raise InputError(
                f'{language.source}: no language data for {len(missing)} of the classes, such as '
                f'{missing[0]!r}; `mmrahp-hpt describe` writes it'
            )
        return [language.get_descriptions(name, count) for name in self.names]
