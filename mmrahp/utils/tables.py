"""Tables for the terminal and the docs."""

from collections.abc import Iterable, Iterator, Sequence


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """A Markdown table, line by line, so that slow rows can be printed as they are computed."""
    yield _format_row(header)
    yield _format_row(['---'] * len(header))
    yield from map(_format_row, rows)


def _format_row(cells: Sequence[object]) -> str:
    return '| ' + ' | '.join(str(cell).replace('|', r'\|') for cell in cells) + ' |'
