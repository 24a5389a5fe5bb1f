"""Extract class names from text that is laid out as a list or as a table."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import NamedTuple

from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

SEPARATORS = ',;\t，、；'

_MAX_CAPTION_ROWS = 5
_BULLET = r'[-*+•◦▪‣·●–—]'
_ORDINAL = r'\(?\d{1,6}[.):]'
_SYNSET_OR_MID = r'n\d{8}|/[mg]/\w+'
_ID_CELL = re.compile(rf'-?\d{{1,9}}(\.0)?|{_ORDINAL}|{_BULLET}|{_SYNSET_OR_MID}')
_BULLET_PREFIX = re.compile(rf'(?:{_BULLET}|{_SYNSET_OR_MID})\s+(?:\[[ xX]\]\s+)?|[•●]')
_ORDINAL_PREFIX = re.compile(rf'{_ORDINAL}\s+')
# A class name can start like this too ("7 up", "E. coli"), so only consecutive values are markers.
_COUNTER_PREFIX = re.compile(r'(\d{1,6})(?:\s+[-–=:]\s+|\s+|[.):=](?!\d))|([a-zA-Z])[.)]\s+')
_NAME_TITLE = re.compile(r'(object|predicate|relation|class|label|name|category|display| |e?s)+')
_ID_TITLE = re.compile(r'((object|predicate|class|label|category) ?)?(id|index|idx|no\.?|number|#)')
# Any separator, heading, quote or marker. Text without one needs no parsing.
_SYNTAX = re.compile(rf'[{SEPARATORS}|:：]|\n[^\S\n]*+(?:[\W\d](?<!\n)|[a-zA-Z][.)]|n\d{{8}})')
_TABLE_RULE = re.compile(r':?-{2,}:?')
_QUOTE_PAIRS = (('"', '"'), ("'", "'"), ('“', '”'), ('‘', '’'), ('**', '**'), ('`', '`'))


class Cell(NamedTuple):
    text: str
    is_quoted: bool = False


class Row(NamedTuple):
    line_number: int
    cells: list[Cell]

    def get_nonempty_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.text]


def parse_inline_list(text: str, source: str) -> list[str]:
    """Return the names in an inline list, where a line may hold any number of them."""
    rows = list(_split_rows(text, SEPARATORS, source))
    cells = _select_name_column(rows, is_spreadsheet=False) if len(rows) > 1 else None
    if cells is None:
        cells = [cell for row in rows for cell in row.get_nonempty_cells()]
    return _strip_markers(cells)


def parse_list_file(text: str, source: str, is_spreadsheet: bool) -> list[str]:
    """Return the names in a file that has one per line, or all of them on its only line.

    Args:
        text: The file's content, without comments.
        source: The file's path, for error messages.
        is_spreadsheet: Whether the first row may be a column title. In a plain list, 'label' is
            a class name.
    """
    if not is_spreadsheet and not _SYNTAX.search(f'\n{text}'):
        return text.split('\n')
    rows = list(_split_rows(text, SEPARATORS, source))
    first_cells = rows[0].get_nonempty_cells() if rows else []
    titles = [normalize_name(cell.text) for cell in first_cells]
    is_id_titled = is_spreadsheet and all(map(_ID_TITLE.fullmatch, titles))
    if is_id_titled and all(_is_id_column(row.get_nonempty_cells()) for row in rows[1:]):
        return []
    if len(rows) < 2:
        is_header = all(_ID_TITLE.fullmatch(t) or _NAME_TITLE.fullmatch(t) for t in titles)
        return [] if is_spreadsheet and is_header else _strip_markers(first_cells)
    # A table with one separator leaves the others unquoted.
    for separators in (SEPARATORS, ';', '\t', '|', ','):
        if any(separator in text for separator in separators):
            with suppress(InputError):
                is_split = separators == SEPARATORS
                table = rows if is_split else list(_split_rows(text, separators, source))
                is_table = separators == '|' or any(len(r.get_nonempty_cells()) > 1 for r in table)
                if is_table and (column := _select_name_column(table, is_spreadsheet)):
                    return _strip_markers(column)
    if is_spreadsheet:
        rows = rows[_count_title_rows(rows) :]
    for row in rows:
        if len(cells := row.get_nonempty_cells()) > 1 and len(rows) > 1:
            raise InputError(
                f'{source}, line {row.line_number}: expected one name per line, found {len(cells)} '
                'cells; title the column of names "name", or put a name that holds a comma in '
                'double quotes'
            )
    return _strip_markers([cell for row in rows for cell in row.get_nonempty_cells()])


def _split_rows(text: str, separators: str, source: str) -> Iterator[Row]:
    """Yield the non-empty rows. Unlike `csv`, this takes several separators and quote styles."""
    space = r'[^\S\n\t]*+'
    end = f'[{separators}\n]'
    marker = rf'(?:(?:{_BULLET}|{_ORDINAL}){space})?'
    cell_pattern = re.compile(
        rf'{space}(?:{marker}(?:"(?P<csv>(?:[^"]|"")*+)"'
        rf"""|'(?P<single>[^'\n]*+)'|“(?P<curly>[^“”\n]*+)”){space}(?={end})"""
        rf'|(?P<plain>[^{separators}\n]*+))(?P<end>{end})'
    )
    line_number, cells = 1, []
    for match in cell_pattern.finditer(re.sub('\r\n?', '\n', text) + '\n'):
        plain = match['plain']
        if plain is None:
            quoted = (match['csv'] or '').replace('""', '"') or match['single'] or match['curly']
            cells.append(Cell((quoted or '').strip(), is_quoted=True))
        elif plain.startswith('"') and plain.count('"') == 1:
            raise InputError(
                f'{source}, line {line_number}: the quote in {plain!r:.40} is not closed'
            )
        else:
            cells.append(Cell(plain.strip()))
        if match['end'] == '\n':
            if any(cell.text and not _TABLE_RULE.fullmatch(cell.text) for cell in cells):
                yield Row(line_number, cells)
            cells = []
        line_number += match[0].count('\n')


def _count_title_rows(rows: Sequence[Row]) -> int:
    """Count the rows above a one-column table's names: its header, and any caption."""
    for index, row in enumerate(rows[:-1][:_MAX_CAPTION_ROWS]):
        follows_blank_line = index == 0 or row.line_number > rows[index - 1].line_number + 1
        if follows_blank_line and _NAME_TITLE.fullmatch(
            normalize_name(row.get_nonempty_cells()[0].text)
        ):
            return index + 1
    return 0


def _select_name_column(rows: Sequence[Row], is_spreadsheet: bool) -> list[Cell] | None:
    """Return the names of a table with several columns, or None if the column is ambiguous."""
    for index, row in enumerate(rows[:-1][:_MAX_CAPTION_ROWS]):
        titles = [normalize_name(cell.text) for cell in row.cells]
        is_header = is_spreadsheet or not titles[0] or any(map(_ID_TITLE.fullmatch, titles))
        if is_header and len(titles) > 1 and any(map(_NAME_TITLE.fullmatch, titles)):
            return _select_titled_column(titles, rows[index + 1 :])
        if len(row.get_nonempty_cells()) > 1:
            break
    # Without a header, every row must be an id and a name. pandas titles such a table ",0".
    pairs = [row.get_nonempty_cells() for row in rows]
    first_texts = [normalize_name(cell.text) for cell in pairs[0]]
    if first_texts == ['0'] or first_texts[0].endswith(':') or _ID_TITLE.fullmatch(first_texts[0]):
        del pairs[0]
    if any(len(pair) != 2 for pair in pairs):
        return None
    first, second = map(list, zip(*pairs))
    if _is_id_column(first) == _is_id_column(second):
        return None
    return _sort_by_id(second, first) if _is_id_column(first) else _sort_by_id(first, second)


def _select_titled_column(titles: list[str], rows: Sequence[Row]) -> list[Cell] | None:
    if any(cell.text for row in rows for cell in row.cells[len(titles) :]):
        return None
    padded = [(row.cells + [Cell('')] * len(titles))[: len(titles)] for row in rows]
    columns = list(map(list, zip(*padded)))
    candidates = [index for index, title in enumerate(titles) if _NAME_TITLE.fullmatch(title)]
    if len(candidates) > 1:
        candidates = [index for index in candidates if not _is_id_column(columns[index])]
    if len(candidates) > 1:
        candidates = [index for index in candidates if titles[index].endswith('name')]
    if len(candidates) != 1:
        return None
    names = columns[candidates[0]]
    ids = [column for title, column in zip(titles, columns) if _ID_TITLE.fullmatch(title)]
    if _is_id_column(names) and len(titles) > 1 + len(ids):
        return None  # "label,description", where the label is the id
    return _sort_by_id(names, ids[0]) if ids else names


def _is_id_column(cells: Sequence[Cell]) -> bool:
    return all(_ID_CELL.fullmatch(cell.text) for cell in cells)


def _sort_by_id(names: list[Cell], id_cells: Sequence[Cell]) -> list[Cell]:
    """Order the names by id if the ids are consecutive integers; other numbers may be counts."""
    if not all(cell.text.isdecimal() and len(cell.text) < 10 for cell in id_cells):
        return names
    ids = [int(cell.text) for cell in id_cells]
    if sorted(ids) != list(range(min(ids), min(ids) + len(ids))):
        return names
    return [name for _, name in sorted(zip(ids, names))]


def _strip_markers(cells: Sequence[Cell]) -> list[str]:
    """Drop headings such as "Animals:", and the bullets and numbers before unquoted names."""
    cells = [cell for cell in cells if cell.text]
    if len(cells) > 1:
        cells = [c for c in cells if c.is_quoted or not _unquote(c.text).endswith((':', '：'))]
    cells = [_strip_prefix(cell, _BULLET_PREFIX) for cell in cells]
    ordinal_count = sum(cell != _strip_prefix(cell, _ORDINAL_PREFIX) for cell in cells)
    # One such name in a longer list, as "1. FC Köln", is not a numbered item.
    if ordinal_count >= min(2, len(cells) / 2):
        cells = [_strip_prefix(cell, _ORDINAL_PREFIX) for cell in cells]
    elif _is_enumerated(cells):
        cells = [_strip_prefix(cell, _COUNTER_PREFIX) for cell in cells]
    return [cell.text if cell.is_quoted else _unquote(cell.text) for cell in cells]


def _is_enumerated(cells: Sequence[Cell]) -> bool:
    """Whether the cells are distinct names numbered 0, 1, 2, ... or 1, 2, 3, ... or a, b, c, ..."""
    counters, names = [], set()
    for cell in cells:
        if cell.is_quoted or not (match := _COUNTER_PREFIX.match(cell.text)):
            return False
        counters.append(int(match[1]) if match[1] else ascii_lowercase.index(match[2].lower()))
        names.add(normalize_name(cell.text[match.end() :]))
    is_consecutive = counters == list(range(counters[0], counters[0] + len(cells)))
    return is_consecutive and counters[0] <= 1 and len(names - {''}) == len(cells) > 1


def _strip_prefix(cell: Cell, prefix: re.Pattern[str]) -> Cell:
    match = None if cell.is_quoted else prefix.match(cell.text)
    return Cell(cell.text[match.end() :]) if match else cell


def _unquote(text: str) -> str:
    for opening, closing in _QUOTE_PAIRS:
        if len(text) > 2 * len(opening) and text.startswith(opening) and text.endswith(closing):
            return text[len(opening) : -len(closing)]
    return text
