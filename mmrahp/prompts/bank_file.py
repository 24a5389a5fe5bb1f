"""Prompt banks as JSON files."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmrahp.prompts.bank import PromptBank
from mmrahp.prompts.super_entities import (
    SuperEntityMap,
    check_triplet_count,
    parse_super_entity_map,
)
from mmrahp.prompts.templates import Templates, stem_predicate
from mmrahp.registry import PROMPT_BANKS
from mmrahp.structures.names import clean_names
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, write_json

FORMAT = 'mmrahp-prompt-bank'
FORMAT_VERSION = 1
MAX_DESCRIPTIONS = 64

Triplet = tuple[str, str, str]
"""Super entity, predicate, super entity."""

logger = logging.getLogger(__name__)


@dataclass
class BankContent:
    """The content of a bank file. ``llm`` records the model and the request parameters."""

    groups: SuperEntityMap
    predicates: Sequence[str]
    descriptions: Mapping[Triplet, Sequence[str]]
    llm: dict[str, Any]
    templates: Templates = field(default_factory=Templates)

    def write(self, path: str | Path) -> None:
        nested: dict[str, dict[str, dict[str, list[str]]]] = {name: {} for name in self.predicates}
        for (subject, predicate, object), texts in self.descriptions.items():
            nested[predicate].setdefault(subject, {})[object] = list(texts)
        content = {
            'format': FORMAT,
            'version': FORMAT_VERSION,
            'llm': self.llm,
            'templates': asdict(self.templates),
            'super_entities': self.groups,
            'descriptions': nested,
        }
        write_json(path, content, indent=1)


@PROMPT_BANKS.register_module()
class FilePromptBank(PromptBank):
    """A bank that ``mmrahp prompts generate`` or ``import`` wrote.

    Args:
        strict: Raise for a triplet that the file lacks. Otherwise it has no descriptions, and is
            scored by its entity-aware prompt alone.

    Attributes:
        objects, predicates: The vocabulary that the bank was generated for; it accepts others.
        llm: The model and the request parameters that produced the descriptions.
    """

    def __init__(self, path: str | os.PathLike, strict: bool = False) -> None:
        self.path, self.strict = Path(path), strict
        content = _read_bank_file(self.path)
        groups = parse_super_entity_map(content.get('super_entities'), f'{path}, super_entities')
        super().__init__(groups, _parse_templates(content.get('templates', {}), self.path))
        self.llm = content.get('llm')
        self.objects = [name for members in groups.values() for name in members]
        nested = dict(self._get_items(content.get('descriptions'), 'descriptions'))
        self.predicates = clean_names(nested, f'{path}, descriptions')
        check_triplet_count(len(self.predicates), len(groups) ** 2, self.path)
        self._tables: dict[str, dict[tuple[str, str], tuple[str, ...]]] = {}
        for predicate, subjects in nested.items():
            table = self._tables.setdefault(normalize_name(predicate), {})
            table.update(self._parse_table(predicate, subjects))
        self._keys_by_stem = {stem_predicate(key): key for key in reversed(self._tables)}

    def descriptions(self, subject: str, predicate: str, object: str) -> tuple[str, ...]:
        key = normalize_name(predicate)
        if key not in self._tables:
            self._tables[key] = self._tables.get(
                self._keys_by_stem.get(stem_predicate(key), ''), {}
            )
            if not (self._tables[key] or self.strict):
                logger.warning(f'{self.path} has no region descriptions for {predicate!r}')
        texts = self._tables[key].get((normalize_name(subject), normalize_name(object)))
        if texts is None and self.strict:
            raise InputError(f'{self.path} lacks ({subject}, {predicate}, {object})')
        return texts or ()

    def _parse_table(
        self, predicate: str, subjects: object
    ) -> Iterator[tuple[Any, tuple[str, ...]]]:
        known_names = {normalize_name(name) for name in self.super_entities}
        for subject, objects in self._get_items(subjects, repr(predicate)):
            for object, texts in self._get_items(objects, f'{predicate!r}, {subject!r}'):
                location = f'{self.path}, ({subject}, {predicate}, {object})'
                for name in (subject, object):
                    if normalize_name(name) not in known_names:
                        raise InputError(f'{location}: {name!r} is not among its super_entities')
                yield (
                    (normalize_name(subject), normalize_name(object)),
                    clean_descriptions(texts, location),
                )

    def _get_items(self, value: object, location: str) -> Iterable[tuple[str, Any]]:
        if not isinstance(value, dict):
            raise InputError(
                f'{self.path}, {location}: expected {{predicate: {{subject: {{object: [texts]}}}}}}'
            )
        return value.items()


def clean_descriptions(texts: object, source: str) -> tuple[str, ...]:
    """Validate a triplet's descriptions, and drop empty ones and duplicates."""
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise InputError(f'{source}: expected a list of descriptions, not {texts!r:.40}')
    cleaned = tuple(dict.fromkeys(' '.join(words) for text in texts if (words := text.split())))
    if not all(map(str.isprintable, cleaned)):
        raise InputError(f'{source}: a description contains control or invisible characters')
    if len(cleaned) > MAX_DESCRIPTIONS:
        raise InputError(f'{source}: more than {MAX_DESCRIPTIONS} descriptions, the limit')
    return cleaned


def _read_bank_file(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or content.get('format') != FORMAT:
        raise InputError(
            f'{path}: not a prompt bank; `mmrahp prompts generate` writes one, and '
            "`mmrahp prompts import` converts the files of RAHP's reference implementation"
        )
    if content.get('version') != FORMAT_VERSION:
        raise InputError(
            f'{path}: a bank of version {content.get("version")!r:.20}, '
            f'and this mmrahp reads version {FORMAT_VERSION}'
        )
    return content


def _parse_templates(value: Any, path: Path) -> Templates:
    try:
        return Templates(**value)
    except TypeError as error:
        raise InputError(f'{path}: templates may contain only "entity" and "region"') from error
    except InputError as error:
        raise InputError(f'{path}: {error}') from error
