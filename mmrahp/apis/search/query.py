"""The triplet and the options of a search."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from mmrahp.apis.limits import MAX_TOP
from mmrahp.structures.name_tables import SEPARATORS
from mmrahp.structures.names import clean_names
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

WILDCARD = '*'
DEFAULT_TOP = 10

# The prompts add their own article.
_ARTICLE = re.compile(r'^(an?|the) ', re.IGNORECASE)
_QUOTES = ' "\'“”‘’'

type QueryLike = str | Sequence[str] | Query


@dataclass(frozen=True)
class Query:
    """A triplet of names. None matches any name in the model's default vocabulary."""

    subject: str | None
    predicate: str | None
    object: str | None

    @classmethod
    def parse(cls, query: QueryLike) -> Query:
        """Parse ``'SUBJECT, PREDICATE, OBJECT'`` or three strings; ``'*'`` is the wildcard."""
        if isinstance(query, Query):
            return query
        fields = re.split(f'[{SEPARATORS}]', query) if isinstance(query, str) else query
        has_three = isinstance(fields, Sequence) and len(fields) == 3
        if not has_three or not all(isinstance(f, str) and f.strip(_QUOTES) for f in fields):
            raise InputError(
                'the query must be "SUBJECT, PREDICATE, OBJECT", such as "person, riding, *", '
                f'not {reprlib.repr(query)}'
            )
        subject, predicate, target = map(_parse_name, fields)
        return cls(
            subject and _ARTICLE.sub('', subject), predicate, target and _ARTICLE.sub('', target)
        )

    def __str__(self) -> str:
        return ', '.join(name or WILDCARD for name in astuple(self))


def validate_search_options(top: int, threshold: float) -> None:
    if not isinstance(top, int) or not 1 <= top <= MAX_TOP:
        raise InputError(f'top must be an integer within 1..{MAX_TOP:,}, not {top!r}')
    if not 0 <= threshold <= 1:
        raise InputError(f'threshold must be within 0..1, not {threshold}')


def _parse_name(text: str) -> str | None:
    [name] = clean_names([text.strip(_QUOTES)], 'the query')
    if normalize_name(name) == WILDCARD:
        return None
    if WILDCARD in name:
        raise InputError(f'the query: {WILDCARD} replaces a whole name, not a part of {name!r}')
    return name
