"""Base and novel splits: builtin ones by name, or a custom list."""

import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mmrahp.structures.names import read_names, split_names
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

# The name of a builtin split, or the novel names as `read_names` takes them.
Split = str | Path | Sequence[str]

logger = logging.getLogger(__name__)

# OvSGTR's 45 novel VG150 classes, each with the base classes that substitute for it in training.
_VG150_SUBSTITUTES = {
    'bed': '', 'bench': 'seat', 'bike': 'vehicle motorcycle', 'boy': 'men', 'building': '',
    'bus': 'vehicle', 'car': 'vehicle', 'cat': 'animal', 'chair': 'seat', 'dog': 'animal',
    'door': '', 'ear': '', 'elephant': 'animal', 'fence': '', 'giraffe': 'animal', 'girl': 'lady',
    'glass': '', 'hair': '', 'hand': 'paw', 'hat': 'cap', 'head': 'men', 'horse': 'animal',
    'jacket': 'coat', 'leg': 'branch', 'man': 'animal', 'pant': '', 'person': 'people',
    'plane': 'airplane', 'plate': 'food', 'pole': '', 'shirt': '', 'shoe': '', 'short': '',
    'sign': 'house', 'snow': '', 'street': 'sidewalk', 'table': 'board desk', 'tail': '',
    'track': 'railing', 'train': 'vehicle', 'tree': 'plant', 'wheel': 'tire', 'window': '',
    'woman': 'lady', 'zebra': 'animal',
}  # fmt: skip

OBJECT_SPLITS = {'vg150-ovsgtr': list(_VG150_SUBSTITUTES)}

PREDICATE_SPLITS = {
    'vg150-rare': split_names(
        'across, along, and, eating, flying in, growing on, laying on, lying on, mounted on, '
        'on back of, painted on, part of, says, using, walking in'
    ),
    'vg150-ovsgtr': split_names(
        'attached to, belonging to, eating, for, in, of, on, painted on, part of, playing, '
        'riding, says, walking in, walking on, wears'
    ),
    'vg150-recode': split_names(
        'carrying, covered in, covering, eating, flying in, growing on, hanging from, holding, '
        'laying on, looking at, lying on, mounted on, painted on, parked on, playing, riding, '
        'says, sitting on, standing on, to, using, walking in, walking on, watching'
    ),
    'oiv6': split_names(
        'surf, hang, drink, ride, dance, skateboard, catch, inside of, eat, cut, kiss, '
        'interacts with, under, hug, throw, hits, snowboard, kick, ski, plays, read'
    ),
    'vrd': split_names(
        'attach to, beneath, beside, carry, cover, drive, eat, inside, kick, lean on, lying on, '
        'on the top of, over, park on, pull, ride, sit on, sleep on, stand next to, '
        'walk next to, watch'
    ),
}


def apply_split(
    vocabulary: Vocabulary,
    predicates: Split | None = None,
    objects: Split | None = None,
    strict: bool = False,
) -> Vocabulary:
    """Mark the novel predicates and objects of a vocabulary.

    Names that are not in the vocabulary are listed in one warning.

    Raises:
        InputError: A split matches none of the vocabulary; with ``strict``, also if a custom
            list has an unknown name, since the intended class would be trained on.
    """
    return replace(
        vocabulary,
        novel_predicates=_resolve_novel_names(
            predicates, vocabulary.predicates, PREDICATE_SPLITS, 'predicates', strict
        ),
        novel_objects=_resolve_novel_names(
            objects, vocabulary.objects, OBJECT_SPLITS, 'objects', strict
        ),
    )


def get_substitute_classes(objects: Split | None) -> dict[str, list[str]]:
    """Return the base classes that replace each novel class in training, if the split has any."""
    if not isinstance(objects, str) or _normalize_split_name(objects) != 'vg150-ovsgtr':
        return {}
    return {novel: bases.split() for novel, bases in _VG150_SUBSTITUTES.items()}


def describe_split(vocabulary: Vocabulary) -> str:
    """Return the split's class counts as text, with its name if it is builtin."""
    class_lists = (
        ('predicates', vocabulary.predicates, vocabulary.novel_predicates, PREDICATE_SPLITS),
        ('objects', vocabulary.objects, vocabulary.novel_objects, OBJECT_SPLITS),
    )
    descriptions = []
    for class_type, names, novel, builtin_splits in class_lists:
        if novel:
            counts = f'{len(names) - len(novel)} base / {len(novel)} novel {class_type}'
            # A small vocabulary may lack some of a split's names, so over half must match.
            matches = [
                split_name
                for split_name, split in builtin_splits.items()
                if _intersect_names(names, split) == list(novel) and 2 * len(novel) > len(split)
            ]
            descriptions.append(f'{matches[0]} ({counts})' if matches else counts)
    return ', '.join(descriptions) or 'none'


def _resolve_novel_names(
    split: Split | None,
    names: Sequence[str],
    builtin_splits: Mapping[str, list[str]],
    class_type: str,
    strict: bool,
) -> list[str]:
    if not split:
        return []
    is_builtin = isinstance(split, str) and _normalize_split_name(split) in builtin_splits
    requested = (
        builtin_splits[_normalize_split_name(str(split))] if is_builtin else read_names(split)
    )
    novel = _intersect_names(names, requested)
    if not novel:
        examples = ', '.join(requested[:5]) + ', ...' * (len(requested) > 5)
        raise InputError(
            f'none of the novel {class_type} ({examples}) is in the vocabulary; '
            f'the named splits are {", ".join(builtin_splits)}'
        )
    novel_keys = set(map(normalize_name, novel))
    if missing := [name for name in requested if normalize_name(name) not in novel_keys]:
        if strict and not is_builtin:
            closest = difflib.get_close_matches(missing[0], names, n=1)
            hint = f'; did you mean {closest[0]!r}?' if closest else ''
            missing_text = ', '.join(map(repr, missing[:5]))
            raise InputError(
                f'novel_{class_type} lists {missing_text}, which the vocabulary lacks{hint}'
            )
        logger.warning('The vocabulary lacks these novel %s: %s', class_type, ', '.join(missing))
    return novel


def _normalize_split_name(name: str) -> str:
    return normalize_name(name).replace(' ', '-')


def _intersect_names(names: Iterable[str], requested: Iterable[str]) -> list[str]:
    keys = set(map(normalize_name, requested))
    return [name for name in names if normalize_name(name) in keys]
