"""The confusion matrix of predicates."""

from collections.abc import Sequence
from typing import IO

import numpy as np

from mmrahp.evaluation.matching import MIN_IOU, iou, rank_relations
from mmrahp.structures.annotation import Annotation

#: The last column: no top-K prediction matches the subject and the object.
UNMATCHED_LABEL = '(unmatched)'


def match_predicates(ground_truth: Annotation, prediction: Annotation, k: int) -> np.ndarray:
    """The predicted predicate id of each ground-truth relation, or -1; shape [m].

    The candidates are the top ``k`` relations under the graph constraint whose subject and object
    match in label and box. The correct predicate is preferred, then the highest rank, so the
    diagonal counts exactly the relations that R@``k`` recalls.
    """
    ranked = prediction.relations[rank_relations(prediction, predicates_per_pair=1)[:k]]
    gt_pairs, pred_pairs = ground_truth.relations[:, None, :2], ranked[:, :2]
    matches = ground_truth.labels[gt_pairs] == prediction.labels[pred_pairs]
    matches &= iou(ground_truth.boxes[gt_pairs], prediction.boxes[pred_pairs]) >= MIN_IOU
    is_correct = ground_truth.relations[:, 2, None] == ranked[:, 2]
    priorities = matches.all(axis=2) * (1 + is_correct)
    # Column 0 has the lowest priority, and wins only if nothing matches.
    return np.r_[-1, ranked[:, 2]][np.pad(priorities, ((0, 0), (1, 0))).argmax(axis=1)]


def save_confusion_plot(
    counts: np.ndarray,
    predicates: Sequence[str],
    max_predicates: int,
    file: IO[bytes],
    plot_format: str,
) -> None:
    """Plot the rows of the most frequent predicates, each normalized to 100%.

    Args:
        counts: Ground truth by prediction, shape [P, P + 1]; the last column is unmatched.
    """
    from matplotlib.figure import Figure

    totals = counts.sum(axis=1)
    rows = np.argsort(-totals, kind='stable')[: min(max_predicates, np.count_nonzero(totals))]
    other = np.delete(counts[rows, :-1], rows, axis=1).sum(axis=1)
    cells = np.column_stack([counts[np.ix_(rows, rows)], other, counts[rows, -1]])
    percentages = 100 * cells / totals[rows, None]
    side = 3.5 + 0.3 * len(rows)
    figure = Figure(figsize=(side + 1, side), layout='constrained')
    axes = figure.subplots()
    axes.imshow(percentages, cmap='Blues', vmin=0, vmax=100)
    for row, column in np.argwhere(percentages > 0.5):
        value = percentages[row, column]
        color = 'white' if value > 55 else 'black'
        axes.text(column, row, f'{value:.0f}', ha='center', va='center', color=color, fontsize=8)
    labels = [predicates[index][:40] for index in rows]
    axes.set_xticks(
        range(len(rows) + 2), [*labels, '(other)', UNMATCHED_LABEL], rotation=90, parse_math=False
    )
    row_labels = [f'{label} ({total:,})' for label, total in zip(labels, totals[rows].tolist())]
    axes.set_yticks(range(len(rows)), row_labels, parse_math=False)
    axes.set(xlabel='predicted predicate, % of row', ylabel='ground-truth predicate (relations)')
    figure.savefig(file, format=plot_format, dpi=120)
