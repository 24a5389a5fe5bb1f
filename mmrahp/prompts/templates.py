"""Prompt templates, and the stemming that matches a predicate's inflections."""

import re
from dataclasses import dataclass
from functools import lru_cache
from string import Formatter

import snowballstemmer

from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

_STOP_WORDS = frozenset({'a', 'an', 'the', 'is', 'are'})
_IRREGULAR_VERBS = {
    'ate': 'eat', 'eaten': 'eat', 'caught': 'catch', 'drank': 'drink', 'driven': 'drive',
    'drove': 'drive', 'fed': 'feed', 'flew': 'fly', 'goes': 'go', 'grew': 'grow', 'grown': 'grow',
    'had': 'have', 'has': 'have', 'held': 'hold', 'hung': 'hang', 'laid': 'lay', 'ran': 'run',
    'ridden': 'ride', 'rode': 'ride', 'said': 'say', 'sat': 'sit', 'slept': 'sleep',
    'stood': 'stand', 'swam': 'swim', 'threw': 'throw', 'wore': 'wear', 'worn': 'wear',
}  # fmt: skip
_VOWEL_SOUND = re.compile(r'(?!uni|u[st][aeio]|uk|eu|one\b)[aeiou]|hour', re.IGNORECASE)


@lru_cache(maxsize=65_536)
def stem_predicate(name: str) -> str:
    """Return a key that the inflections of one predicate share.

    'ride', 'Riding' and 'rides' have one key, and so do 'in front of' and 'in the front of'.
    Keys are not for display: they contain stems such as 'carri'.
    """
    words = normalize_name(name).replace('-', ' ').split()
    words = [_IRREGULAR_VERBS.get(word, word) for word in words if word not in _STOP_WORDS] or words
    # A stemmer is stateful, so threads cannot share one.
    return ' '.join(snowballstemmer.stemmer('english').stemWords(words))


def add_article(noun: str) -> str:
    """Return 'a dog' for 'dog', and 'an animal' for 'animal'."""
    return f'an {noun}' if _VOWEL_SOUND.match(noun) else f'a {noun}'


@dataclass(frozen=True)
class Templates:
    """The two templates of RAHP's Section 4.2.

    Attributes:
        entity: The entity-aware prompt. Subject and object include their articles.
        region: The region-aware prompt around one description.
    """

    entity: str = 'A photo of {subject} {predicate} {object}'
    region: str = 'A region that reflects {description}'

    def __post_init__(self) -> None:
        _validate_fields(self.entity, {'subject', 'predicate', 'object'})
        _validate_fields(self.region, {'description'})


def _validate_fields(template: str, names: set[str]) -> None:
    """Reject attribute access and format specifications, since a template may come from a file."""
    try:
        fields = {tuple(part[1:]) for part in Formatter().parse(template) if part[1] is not None}
    except TypeError, ValueError:
        fields = set()
    if not str(template).isprintable():
        raise InputError(f'the template {template!r:.80} contains control or invisible characters')
    if fields != {(name, '', None) for name in names}:
        expected = ', '.join(f'{{{name}}}' for name in sorted(names))
        raise InputError(
            f'the template {template!r:.80} must have exactly these fields: {expected}'
        )
