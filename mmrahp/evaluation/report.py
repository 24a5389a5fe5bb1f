"""The result of an evaluation: as data, as a table and as a plot."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmrahp.evaluation import classification, open_images
from mmrahp.evaluation.matching import RECALL_KS
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import atomic_write

MAX_PLOTTED_PREDICATES = 150
PLOT_FORMATS = ('png', 'svg', 'pdf', 'jpg')

_DESCRIPTIONS = {
    'R': 'recall with the graph constraint',
    'mR': 'mean recall over {all} of {source}{absent}',
    'mR_occurring': 'mean recall over the {occurring} of them in the ground truth',
    'F': 'harmonic mean of R and mR',
    'ngR': 'recall, no graph constraint',
    'ngmR': 'mean recall, no graph constraint',
    'zR': 'recall of zero-shot triplets',
    'novel_objects/R': 'recall where both objects are novel',
}
_SUMMARY_KEYS = {
    'Open Images': open_images.METRIC_KEYS,
    'Labeled triplets': classification.METRIC_KEYS,
}


@dataclass
class PredicateResult:
    """One predicate's ``R@K`` if it occurs, and its ``AP`` and ``AUC`` if it counts in mAP."""

    name: str
    relation_count: int
    novel: bool
    metrics: dict[str, float]


@dataclass
class Report:
    """Metrics in percent.

    Attributes:
        image_count: The number of images that have ground-truth relations.
        predicate_source: The origin of ``predicates``, which mR averages over.
        notes: Why a metric is omitted, or may be lower than the model's own.
    """

    task: str
    split: str
    image_count: int
    relation_count: int
    metrics: dict[str, float]
    predicates: list[PredicateResult]
    predicate_source: str = "the dataset's vocabulary"
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            'task': self.task,
            'split': self.split,
            'units': 'percent',
            'photos': self.image_count,
            'relations': self.relation_count,
            'mean_over': len(self.predicates),
            'mean_over_source': self.predicate_source,
            'notes': self.notes,
            **self.metrics,
            'per_predicate': {
                p.name: {'relations': p.relation_count, 'novel': p.novel, **p.metrics}
                for p in self.predicates
            },
        }

    def __str__(self) -> str:
        suffix = f'@{RECALL_KS[0]}'
        names = [key.removesuffix(suffix) for key in self.metrics if key.endswith(suffix)]
        width = max(map(len, names))
        lines = [
            f'{self.task}, in percent, on {self.image_count:,} images with '
            f'{self.relation_count:,} relations',
            f'Split: {self.split}',
            '',
            ' ' * width + ''.join(f'{f"@{k}":>8}' for k in RECALL_KS),
        ]
        for name in names:
            if name.endswith('/R'):
                lines.append('')
            values = ''.join(f'{self.metrics[f"{name}@{k}"]:8.2f}' for k in RECALL_KS)
            lines.append(f'{name:<{width}}{values}   {self._describe_metric(name)}'.rstrip())
        for title, keys in _SUMMARY_KEYS.items():
            if scores := [f'{key} {self.metrics[key]:.2f}' for key in keys if key in self.metrics]:
                lines += ['', f'{title}: ' + '   '.join(scores)]
        return '\n'.join([*lines, '', *self.notes] if self.notes else lines)

    def format_predicate_table(self) -> str:
        """One row for each predicate that occurs, most frequent first."""
        predicates = self._list_occurring_predicates()
        keys = list(dict.fromkeys(key for p in predicates for key in p.metrics))
        lines = [''.join(f'{key:>8}' for key in keys) + '  relations  predicate']
        for p in predicates:
            values = ''.join(f'{p.metrics[k]:8.2f}' if k in p.metrics else ' ' * 8 for k in keys)
            lines.append(f'{values}{p.relation_count:11,}  {p.name}{" (novel)" * p.novel}')
        return '\n'.join(lines)

    def save_plot(self, path: str | Path, k: int = 50) -> None:
        """Write a bar chart of each predicate's R@``k``, most frequent first."""
        from matplotlib.figure import Figure

        plot_format = get_plot_format(path)
        occurring = self._list_occurring_predicates()
        plotted = occurring[:MAX_PLOTTED_PREDICATES]
        figure = Figure(figsize=(8, 1.6 + 0.2 * len(plotted)), layout='constrained')
        axes = figure.subplots()
        for novel, color in ((False, '#4477aa'), (True, '#ee7733')):
            rows = [row for row, p in enumerate(plotted) if p.novel == novel]
            values = [plotted[row].metrics[f'R@{k}'] for row in rows]
            bars = axes.barh(rows, values, color=color, label='novel' if novel else 'base')
            axes.bar_label(bars, fmt='%.0f', padding=2, fontsize=8)
        labels = [f'{p.name[:40]} ({p.relation_count:,})' for p in plotted]
        axes.set_yticks(range(len(plotted)), labels, parse_math=False, fontsize=9)
        axes.set(xlim=(0, 106), ylim=(len(plotted) - 0.4, -0.6), xlabel=f'R@{k}, percent')
        axes.set_ylabel('predicate (ground-truth relations)')
        axes.spines[['top', 'right']].set_visible(False)
        subset = f'; the {len(plotted)} most frequent' * (len(plotted) < len(occurring))
        axes.set_title(f'{self.task} recall by predicate{subset}\nSplit: {self.split}', fontsize=10)
        if len({p.novel for p in plotted}) > 1:
            figure.legend(loc='outside lower right', ncols=2, frameon=False)
        with atomic_write(path, 'wb') as file:
            figure.savefig(file, format=plot_format, dpi=120)

    def _list_occurring_predicates(self) -> list[PredicateResult]:
        occurring = (p for p in self.predicates if p.relation_count)
        return sorted(occurring, key=lambda p: -p.relation_count)

    def _describe_metric(self, name: str) -> str:
        group, _, metric = name.rpartition('/')
        if name not in _DESCRIPTIONS and not metric.startswith('mR'):
            return ''
        members = [p for p in self.predicates if not group or p.novel == (group == 'novel')]
        noun = f'{group} predicate{"s" * (len(members) != 1)}'.lstrip()
        absent_count = sum(not p.relation_count for p in members)
        return _DESCRIPTIONS.get(name, _DESCRIPTIONS[metric]).format(
            all=f'the {len(members)} {noun}',
            source=self.predicate_source,
            absent=f', with 0 for the {absent_count} absent' * bool(absent_count),
            occurring=len(members) - absent_count,
        )


def get_plot_format(path: str | Path) -> str:
    plot_format = Path(path).suffix.lower().lstrip('.')
    if plot_format not in PLOT_FORMATS:
        raise InputError(f'{path}: a plot must end in .{", .".join(PLOT_FORMATS)}')
    return plot_format
