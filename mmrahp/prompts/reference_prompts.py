"""Importing the region prompts, or raw LLM responses, of RAHP's reference implementation."""

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from mmrahp.prompts.bank_file import FORMAT, BankContent, Triplet, clean_descriptions
from mmrahp.prompts.super_entities import (
    BUILTIN_MAPS,
    SuperEntityMap,
    check_triplet_count,
    parse_super_entity_map,
    read_super_entity_map,
)
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, read_text

# The reference implementation's misspellings of six Open Images super entities.
_SPELLING_CORRECTIONS = {
    'accessorie': 'accessory',
    'ball-relatedsport item': 'ball-related sport item',
    'winter sportitem': 'winter sport item',
    'upper bodyclothing': 'upper body clothing',
    'kitchentool': 'kitchen tool',
    'watervehicle': 'water vehicle',
}
# The paper's own worked examples say "Rescriptions", and LLMs copy that.
_HEADING = re.compile(r'region[\s_][dr]escriptions?[\s*]*:', re.IGNORECASE)
_QUOTED = re.compile(r'["“”]([^"“”\n]*\w[^"“”\n]*)["“”]')
_BULLETED = re.compile(r'^[ \t]*(?:[-*•]|\d+[.)])[ \t]+(.*\w.*)', re.MULTILINE)

logger = logging.getLogger(__name__)


def parse_description_list(response: str) -> list[str]:
    """Return the quoted, or else the bulleted, lines under a response's 'Region Descriptions:'."""
    *preamble, listing = _HEADING.split(response)
    if not preamble:
        return []
    return _QUOTED.findall(listing) or _BULLETED.findall(listing)


def import_reference_prompts(path: Path, super_entities: str | None, model: str) -> BankContent:
    """Convert a file of ``subject_predicate_object`` keys with descriptions or raw responses.

    Args:
        super_entities: See ``read_super_entity_map``. By default, the builtin map that has
            all of the file's super entities.
        model: The LLM that wrote the file, stored as metadata.
    """
    descriptions: dict[Triplet, tuple[str, ...]] = {}
    for location, key, value in _read_entries(path):
        texts = parse_description_list(value) if isinstance(value, str) else value
        triplet = _parse_triplet(key, location)
        # A log of responses may have several attempts at a triplet; the last valid one is used.
        descriptions[triplet] = clean_descriptions(texts, location) or descriptions.get(triplet, ())
    if not any(descriptions.values()):
        raise InputError(f'{path}: contains no region descriptions')
    names = dict.fromkeys(name for subject, _, object in descriptions for name in (subject, object))
    super_entity_map = _resolve_super_entity_map(list(names), super_entities)
    predicates = list(dict.fromkeys(predicate for _, predicate, _ in descriptions))
    check_triplet_count(len(predicates), len(super_entity_map) ** 2, path)
    return BankContent(
        super_entity_map, predicates, descriptions, {'model': model, 'imported_from': path.name}
    )


def _read_entries(path: Path) -> Iterator[tuple[str, Any, Any]]:
    """Yield each entry's location, key and value."""
    text = read_text(path)
    if '"rel_text"' in text:
        yield from _read_response_log(text, path)
        return
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f'{path}: expected an object with keys such as "pets_under_table"')
    if content.get('format') == FORMAT:
        raise InputError(f'{path}: this is a prompt bank already, and needs no import')
    for key, value in content.items():
        yield f'{path}, {key!r:.80}', key, value


def _read_response_log(text: str, path: Path) -> Iterator[tuple[str, Any, Any]]:
    for line_number, line in enumerate(io.StringIO(text), start=1):
        if not line.strip():
            continue
        location = f'{path}, line {line_number}'
        try:
            record = orjson.loads(line)
            key, response = record['triplet'], record['rel_text']
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f'{location}: expected one JSON object per line, with "triplet" and "rel_text"'
            ) from error
        yield location, key, response or ''


def _parse_triplet(key: Any, location: str) -> Triplet:
    parts = key.split('_') if isinstance(key, str) else key
    has_three_parts = isinstance(parts, list) and len(parts) == 3
    if not (
        has_three_parts and all(isinstance(part, str) and normalize_name(part) for part in parts)
    ):
        raise InputError(f'{location}: expected subject_predicate_object, with two underscores')
    return _correct_spelling(parts[0]), normalize_name(parts[1]), _correct_spelling(parts[2])


def _correct_spelling(name: str) -> str:
    return _SPELLING_CORRECTIONS.get(normalize_name(name), normalize_name(name))


def _resolve_super_entity_map(names: list[str], source: str | None) -> SuperEntityMap:
    if source is None:
        for map_name in BUILTIN_MAPS:
            if set(names) <= set(super_entity_map := read_super_entity_map(map_name)):
                return super_entity_map
        return parse_super_entity_map(names, 'the keys')
    super_entity_map = {}
    for name, members in read_super_entity_map(source).items():
        super_entity_map.setdefault(_correct_spelling(name), []).extend(members)
    if unmapped := [name for name in names if name not in super_entity_map]:
        logger.warning(f'{source} lacks these super entities, which get no objects: {unmapped}')
    return parse_super_entity_map(super_entity_map | {name: [] for name in unmapped}, source)
