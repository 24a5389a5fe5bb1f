"""Checking that no name that is held out as novel was trained on, in any earlier run."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmrahp.prompts.templates import stem_predicate
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

NAME_FIELDS = ('objects', 'predicates')

Names = Mapping[str, Sequence[str]]


def get_trained_names(checkpoint: Mapping[str, Any]) -> dict[str, list[str]]:
    """The base names of a checkpoint's vocabulary, and those of the runs that it started from."""
    cfg = checkpoint['config'] if 'format_version' in checkpoint else {}
    names = {
        field: list((cfg.get('pretrained_names') or {}).get(field, ())) for field in NAME_FIELDS
    }
    if vocabulary := cfg and checkpoint.get('vocabulary'):
        for field in ('objects',) if cfg['model'].get('type') == 'DetectorOnly' else NAME_FIELDS:
            novel_keys = set(map(normalize_name, vocabulary.get(f'novel_{field}', ())))
            names[field] += [
                name for name in vocabulary[field] if normalize_name(name) not in novel_keys
            ]
    return {field: list(dict.fromkeys(names[field])) for field in NAME_FIELDS}


def validate_novel_names(checkpoint: Mapping[str, Any], vocabulary: Names, source: str) -> None:
    """Raise if ``checkpoint`` was trained on a novel name, which would invalidate its recall.

    An inflection counts ('ride' for 'riding'), unless ``vocabulary`` has it as a base predicate:
    VG150 has both 'wears' and 'wearing', and one split holds out only the first.
    """
    for field, trained_names in get_trained_names(checkpoint).items():
        novel_names = vocabulary[f'novel_{field}']
        base_keys = set(map(normalize_name, vocabulary[field])) - set(
            map(normalize_name, novel_names)
        )
        normalize = stem_predicate if field == 'predicates' else normalize_name
        trained_keys = {
            normalize(name) for name in trained_names if normalize_name(name) not in base_keys
        }
        if leaked := [name for name in novel_names if normalize(name) in trained_keys]:
            raise InputError(
                f'{source}: it was trained on {len(leaked)} {field} that the config holds out '
                f'as novel, such as {leaked[0]!r}'
            )
