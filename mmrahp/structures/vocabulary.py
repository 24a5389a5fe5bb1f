"""The object and predicate names of a dataset or a model."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

# Maps underscores to spaces, and deletes zero-width spaces and byte-order marks.
_CHARACTER_MAP = str.maketrans('_', ' ', '\u200b\ufeff')


def normalize_name(name: str) -> str:
    """Return the key by which names are compared: "Traffic_Light " equals "traffic light"."""
    folded = unicodedata.normalize('NFKC', name).casefold()
    return ' '.join(folded.translate(_CHARACTER_MAP).split())


@dataclass(frozen=True)
class Vocabulary:
    """Names in id order. Ids start at 0, and there is no background entry.

    The novel names are those among ``objects`` and ``predicates`` that are excluded from training.
    """

    objects: Sequence[str]
    predicates: Sequence[str]
    novel_objects: Sequence[str] = ()
    novel_predicates: Sequence[str] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, tuple(getattr(self, field.name)))

    def to_dict(self) -> dict[str, list[str]]:
        return {field.name: list(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_dict(cls, names: Mapping[str, Sequence[str]]) -> Vocabulary:
        return cls(**names)

    @cached_property
    def object_ids(self) -> dict[str, int]:
        """Each object's id, keyed by its normalized name."""
        return {normalize_name(name): index for index, name in enumerate(self.objects)}

    @cached_property
    def predicate_ids(self) -> dict[str, int]:
        """Each predicate's id, keyed by its normalized name."""
        return {normalize_name(name): index for index, name in enumerate(self.predicates)}

    @cached_property
    def base_objects(self) -> tuple[str, ...]:
        return tuple(self.objects[index] for index in self.base_object_ids)

    @cached_property
    def base_predicates(self) -> tuple[str, ...]:
        return tuple(self.predicates[index] for index in self.base_predicate_ids)

    @cached_property
    def base_object_ids(self) -> list[int]:
        return _list_ids_except(self.objects, self.novel_objects)

    @cached_property
    def base_predicate_ids(self) -> list[int]:
        return _list_ids_except(self.predicates, self.novel_predicates)


def _list_ids_except(names: Sequence[str], excluded: Iterable[str]) -> list[int]:
    keys = {normalize_name(name) for name in excluded}
    return [index for index, name in enumerate(names) if normalize_name(name) not in keys]
