"""Read and write class lists: the names of objects or predicates."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from mmrahp.structures.name_tables import SEPARATORS, parse_inline_list, parse_list_file
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_text

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 200
MAX_FILE_BYTES = 10_000_000
VERBATIM_HEADER = '# verbatim: each line below is one name'

_YAML_SUFFIXES = ('.yaml', '.yml')
_LIST_SUFFIXES = ('.txt', '.json', '.csv', '.tsv', '.names', '.list', *_YAML_SUFFIXES)
# A comment, a code fence or Excel's separator hint. "#1 jersey" is a name.
_COMMENT = re.compile(r'^[^\S\n]*+(#(?!\d)|```|sep=).*|[ \t]# (?!\d)[^"#\n]*+$', re.MULTILINE)
_SEPARATOR = re.compile(f'[{SEPARATORS}\r\n]')
_FILE_NAME = re.compile(r'[/\\]|\.[A-Za-z]\w{0,5}$')
_CONTROL = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff]')
_INVISIBLE = re.compile('[\ufeff\u200b]')
_PLACEHOLDER = re.compile(
    r'[_<]+(background|bg|ignore|none|void|pad|unk|no[ _-]?(relation|object))[_>]+'
    r'|no[_-](relation|object)|n/a',
    re.IGNORECASE,
)


def read_names(
    vocabulary: str | os.PathLike | Iterable[str], enforce_limits: bool = True
) -> list[str]:
    """Return the class names of a vocabulary, in order and with their original spelling.

    Placeholders (see `is_placeholder`), list markers and id columns are dropped.

    Args:
        vocabulary: Names; a comma-separated list of them; or the path of a JSON, YAML, CSV or
            text file.
        enforce_limits: Apply `MAX_NAMES` and `MAX_NAME_LENGTH` to a file. They bound a model's
            input; a dataset's own class list may exceed them.

    Raises:
        InputError: It is empty or malformed, or it looks like a file that does not exist.
    """
    if isinstance(vocabulary, os.PathLike):
        return _read_file(Path(vocabulary), enforce_limits)
    if not isinstance(vocabulary, str):
        return clean_names(_drop_placeholders(vocabulary), enforce_limits=enforce_limits)
    path = os.path.expanduser(vocabulary)
    if os.path.exists(path) and not os.path.isdir(path):
        return _read_file(Path(path), enforce_limits)
    _validate_inline_list(vocabulary.strip())
    return split_names(vocabulary)


def split_names(text: str, source: str = 'the vocabulary') -> list[str]:
    """Return the names in a JSON list or an inline list; ``text`` is never treated as a path."""
    is_json = text.lstrip().startswith('[')
    names = _parse_json(text, source) if is_json else parse_inline_list(text, source)
    return clean_names(_drop_placeholders(names), source)


def clean_names(
    names: Iterable[object], source: str = 'the vocabulary', enforce_limits: bool = True
) -> list[str]:
    """Collapse whitespace, and drop empty names and duplicates, keeping the first spelling."""
    cleaned: dict[str, str] = {}
    for entry in names:
        if not isinstance(entry, str):
            raise InputError(f'{source}: a name must be text, not {reprlib.repr(entry)}')
        name = ' '.join(_INVISIBLE.sub('', entry).split())
        if _CONTROL.search(name):
            raise InputError(f'{source}: {name!r:.40} is not plain text; save it as UTF-8')
        if enforce_limits and len(name) > MAX_NAME_LENGTH:
            raise InputError(f'{source}: {name[:30]!r}... is over {MAX_NAME_LENGTH} characters')
        if key := normalize_name(name):
            cleaned.setdefault(key, name)
        if enforce_limits and len(cleaned) > MAX_NAMES:
            raise InputError(f'{source}: more than {MAX_NAMES:,} names, the limit')
    if not cleaned:
        raise InputError(f'{source}: there are no names in it')
    return list(cleaned.values())


def is_placeholder(name: object) -> bool:
    """Whether a class list entry only reserves an id, as `__background__` and `N/A` do."""
    return isinstance(name, str) and _PLACEHOLDER.fullmatch(name.strip()) is not None


def format_names(names: Sequence[str]) -> str:
    """Return the content of a text file from which `read_names` gets exactly ``names``.

    It has one name per line. If any would be parsed as something else, such as a comment or two
    names, `VERBATIM_HEADER` precedes them.
    """
    names = [' '.join(name.split()) for name in names]
    text = ''.join(f'{name}\n' for name in names)
    with suppress(InputError):
        if _parse_file(text, Path('names.txt'), enforce_limits=False) == names:
            return text
    return f'{VERBATIM_HEADER}\n{text}'


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML with every scalar as a string: by default, the predicate "on" would be True."""
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, 'problem_mark', None)
        location = f'{source}, line {mark.line + 1}' if mark else source
        cause = getattr(error, 'problem', None) or type(error).__name__
        raise InputError(f'{location}: not valid YAML: {cause}') from error


def _validate_inline_list(text: str) -> None:
    if text.lower().endswith(_LIST_SUFFIXES):
        raise InputError(f'{text}: no such file')
    if not text or text.startswith('[') or _SEPARATOR.search(text):
        return
    hint = f"if it is a single name, write '{text},'"
    if _FILE_NAME.search(text):
        raise InputError(f'{text}: no such file ({hint})')
    # A bare word is a name, unless it nearly matches a class list in the working directory.
    paths_by_stem = {
        path.stem.lower(): path
        for path in Path().glob('*')
        if path.suffix.lower() in ('', *_LIST_SUFFIXES) and path.is_file()
    }
    for stem in difflib.get_close_matches(text.lower(), paths_by_stem, n=1, cutoff=0.85):
        raise InputError(f'{text}: no such file; did you mean {paths_by_stem[stem]}? ({hint})')


def _read_file(path: Path, enforce_limits: bool) -> list[str]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f'{path}: over {MAX_FILE_BYTES // 10**6} MB, too large for a vocabulary')
    return _parse_file(read_text(path), path, enforce_limits)


def _parse_file(text: str, path: Path, enforce_limits: bool) -> list[str]:
    source, suffix, content = str(path), path.suffix.lower(), text.lstrip()
    if content.startswith(VERBATIM_HEADER):
        lines = content.splitlines()[1:]
        if enforce_limits:
            return clean_names(lines, source)
        return list(
            {normalize_name(line): line.strip() for line in lines if normalize_name(line)}.values()
        )
    if suffix in _YAML_SUFFIXES:
        document = parse_yaml(text, source)
        is_nested = isinstance(document, dict) and 'names' in document
        names = _list_in_id_order(document['names'] if is_nested else document, source)
    elif content.startswith(('[', '{')) or suffix == '.json':
        names = _parse_json(text, source)
    elif enforce_limits and len(set(content.splitlines())) > 3 * MAX_NAMES:
        # Rejected before parsing, with a margin for comments and other spellings of a name.
        raise InputError(f'{source}: more than {MAX_NAMES:,} names, the limit')
    else:
        names = parse_list_file(_COMMENT.sub('', text), source, suffix in ('.csv', '.tsv'))
    return clean_names(_drop_placeholders(names), source, enforce_limits)


def _parse_json(text: str, source: str) -> list:
    try:
        return _list_in_id_order(orjson.loads(text), source)
    except orjson.JSONDecodeError as error:
        raise InputError(f'{source}, line {error.lineno}: not valid JSON: {error.msg}') from error


def _list_in_id_order(names: Any, source: str) -> list:
    """Accept a list of names, {"0": name} or COCO's [{"id": 0, "name": name}]."""
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(names, dict):
            return [names[key] for key in sorted(names, key=int)]
        if all(isinstance(entry, dict) for entry in names):
            return [entry['name'] for entry in sorted(names, key=lambda entry: int(entry['id']))]
    if not isinstance(names, list):
        raise InputError(f'{source}: expected a JSON list of names, such as ["dog", "cat"]')
    return names


def _drop_placeholders(names: Iterable[object]) -> Iterable[object]:
    return (name for name in names if not is_placeholder(name))
