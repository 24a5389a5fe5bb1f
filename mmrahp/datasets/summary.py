"""A dataset's counts and histograms, as text."""

from collections.abc import Sequence

import numpy as np

from mmrahp.datasets.table import AnnotationTable
from mmrahp.datasets.validation import count_anomalies

_BAR_WIDTH = 40
_MAX_OBJECT_ROWS = 15
_MAX_PREDICATE_ROWS = 100


def summarize_dataset(table: AnnotationTable) -> str:
    vocabulary, negative_count = table.vocabulary, len(table.negative_relations)
    lines = [
        f'{len(table):,} images, {len(table.labels):,} objects of {len(vocabulary.objects):,} '
        f'classes, {len(table.relations):,} relations of {len(vocabulary.predicates):,} predicates'
        + f', {negative_count:,} negative relations'
        * bool(negative_count),
        *_format_histogram('Objects', vocabulary.objects, table.labels, _MAX_OBJECT_ROWS),
        *_format_histogram(
            'Predicates', vocabulary.predicates, table.relations[:, 2], _MAX_PREDICATE_ROWS
        ),
    ]
    if anomalies := {
        description: count for description, count in count_anomalies(table).items() if count
    }:
        lines += ['', 'Anomalies, which training accepts']
        lines += [f'{count:9,}  {description}' for description, count in anomalies.items()]
    return '\n'.join(lines)


def _format_histogram(title: str, names: Sequence[str], ids: np.ndarray, limit: int) -> list[str]:
    counts = np.bincount(ids, minlength=len(names))
    sorted_ids = [index for index in np.argsort(-counts, kind='stable').tolist() if counts[index]]
    width = max((len(names[index]) for index in sorted_ids[:limit]), default=0)
    lines = ['', title]
    for index in sorted_ids[:limit]:
        bar = '#' * round(_BAR_WIDTH * counts[index] / counts.max())
        lines.append(f'{counts[index]:9,}  {names[index]:<{width}}  {bar}'.rstrip())
    if len(sorted_ids) > limit:
        lines.append(f'{counts[sorted_ids[limit:]].sum():9,}  {len(sorted_ids) - limit:,} others')
    if unused := [name for name, count in zip(names, counts) if not count]:
        suffix = f' and {len(unused) - 10:,} more' * (len(unused) > 10)
        lines.append(f'{0:9}  {", ".join(unused[:10])}{suffix}')
    return lines
