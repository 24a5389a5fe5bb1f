"""Which ground-truth relations count as zero-shot."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json

_COLUMNS = ('subject', 'object', 'predicate')


@dataclass
class ZeroShotFilter:
    """Label triplets [T, 3] (subject, object, predicate): seen if ``are_seen``, else unseen."""

    triplets: np.ndarray
    are_seen: bool

    def get_mask(self, triplets: np.ndarray) -> np.ndarray:
        """Whether each of the label ``triplets`` [R, 3] is zero-shot, shape [R]."""
        shape = (int(max(triplets.max(), self.triplets.max(initial=0))) + 1,) * 3
        keys, own_keys = (
            np.ravel_multi_index(tuple(t.T), shape) for t in (triplets, self.triplets)
        )
        return np.isin(keys, own_keys) != self.are_seen

    @classmethod
    def from_file(
        cls, path: str | Path, vocabulary: Vocabulary, allow_ids: bool = True
    ) -> ZeroShotFilter:
        """Read a fixed list of unseen triplets.

        Args:
            path: A JSON list of [subject, predicate, object] class names; or an object with such
                ``triplets``, which may also be 1-based ids, and the order of their ``columns``.
            allow_ids: Whether ``vocabulary`` is in the dataset's id order.
        """
        entries, columns = read_json(path), ['subject', 'predicate', 'object']
        try:
            if isinstance(entries, dict):
                entries, columns = entries['triplets'], entries['columns']
            rows = [[row[columns.index(column)] for column in _COLUMNS] for row in entries]
            is_numeric = all(type(value) is int and value > 0 for row in rows for value in row)
            if not is_numeric:
                id_maps = (vocabulary.object_ids, vocabulary.object_ids, vocabulary.predicate_ids)
                rows = [
                    [ids.get(normalize_name(name), -1) + 1 for ids, name in zip(id_maps, row)]
                    for row in rows
                ]
            triplets = np.array(rows, np.int64).reshape(-1, 3) - 1
        except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f'{path}: expected a list of [subject, predicate, object]') from error
        if is_numeric and rows and not allow_ids:
            raise InputError(
                f'{path}: contains ids, so pass --objects and --predicates in id order'
            )
        sizes = [len(vocabulary.objects), len(vocabulary.objects), len(vocabulary.predicates)]
        if (triplets >= sizes).any():
            raise InputError(
                f'{path}: contains ids out of range for {sizes[0]} object classes and '
                f'{sizes[2]} predicates'
            )
        return cls(triplets[(triplets >= 0).all(axis=1)], are_seen=False)
