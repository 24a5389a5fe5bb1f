"""CSV rows whose text stays text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable

# Without it, Excel decodes a CSV file with the system's legacy code page.
BYTE_ORDER_MARK = '\ufeff'

_FORMULA = re.compile(r"\s*[-+=@－＋＝＠]|['\t\r\n]")
_BOOLEAN_OR_ERROR = re.compile(r'\s*(true|false|#[a-z][a-z/0]*[!?]?)\s*', re.IGNORECASE)
# The words that may occur in a number, a date or a time: 1e5, 3 pm, May 4.
_NUMERIC_WORD = re.compile(
    r'[etz]|[ap]m?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?'
    r'|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?',
    re.IGNORECASE,
)


def escape_text(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate or convert ``text``.

    Quotes do not prevent either. Text that starts with an apostrophe gets another, so removing
    one leading apostrophe always restores the original.
    """
    words = re.findall(r'[^\W\d_]+', text)
    is_numeric = re.search(r'\d', text) and all(map(_NUMERIC_WORD.fullmatch, words))
    is_converted = is_numeric or _FORMULA.match(text) or _BOOLEAN_OR_ERROR.fullmatch(text)
    return f"'{text}" if is_converted else text


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    """Return RFC 4180 lines. Numbers are bare, None is empty, and all else is quoted text."""
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(map(_to_cell, row) for row in rows)
    return buffer.getvalue()


def _to_cell(value: object) -> object:
    return value if isinstance(value, int | float | None) else escape_text(str(value))
