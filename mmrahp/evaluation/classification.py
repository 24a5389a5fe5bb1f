"""AP and ROC AUC over triplets that the ground truth labels as positive or negative."""

from collections.abc import Iterator

import numpy as np

from mmrahp.structures.annotation import Annotation

#: A group is scored only if it has this many positives and this many negatives.
MIN_EXAMPLE_COUNT = 5
METRIC_KEYS = ('mAP', 'mAUC', 'verb_AUC')
#: ``triplet`` is (subject label, object label, predicate). ``is_related`` marks a pair with at
#: least one positive. ``score`` is NaN without a prediction.
EXAMPLE_DTYPE = np.dtype(
    [('triplet', 'i4', 3), ('is_positive', '?'), ('is_related', '?'), ('score', 'f8')]
)


def collect_examples(ground_truth: Annotation, prediction: Annotation) -> np.ndarray:
    """One ``EXAMPLE_DTYPE`` row for each labeled triplet. Both must index the same objects."""
    scores = np.ones(len(prediction.relations)) if prediction.scores is None else prediction.scores
    pred_scores = dict(zip(map(tuple, prediction.relations.tolist()), scores.tolist()))
    relations = np.concatenate([ground_truth.relations, ground_truth.negative_relations])
    keys = list(map(tuple, relations.tolist()))
    related_pairs = {key[:2] for key in keys[: len(ground_truth.relations)]}
    examples = np.zeros(len(relations), EXAMPLE_DTYPE)
    examples['triplet'] = np.column_stack([ground_truth.labels[relations[:, :2]], relations[:, 2]])
    examples['is_positive'][: len(ground_truth.relations)] = True
    examples['is_related'] = [key[:2] in related_pairs for key in keys]
    examples['score'] = [pred_scores.get(key, np.nan) for key in keys]
    return examples


def compute_classification_metrics(
    examples: np.ndarray,
) -> tuple[dict[str, float], dict[int, dict[str, float]]]:
    """Those of ``METRIC_KEYS`` that have a group, and ``AP`` and ``AUC`` by predicate id."""
    by_predicate = dict(_score_groups(examples, examples['triplet'][:, 2]))
    related = examples[examples['is_related']]
    triplet_ids = np.unique(related['triplet'], axis=0, return_inverse=True)[1]
    values = (
        [scores['AP'] for scores in by_predicate.values()],
        [scores['AUC'] for scores in by_predicate.values()],
        [scores['AUC'] for _, scores in _score_groups(related, triplet_ids)],
    )
    metrics = {key: float(np.mean(group)) for key, group in zip(METRIC_KEYS, values) if group}
    return metrics, by_predicate


def compute_calibration_error(examples: np.ndarray, bin_count: int = 15) -> float:
    """The expected calibration error in percent, over bins of equal width; NaN without examples."""
    scores = np.nan_to_num(examples['score'])
    bins = (scores * bin_count).astype(int).clip(max=bin_count - 1)
    errors = np.bincount(bins, scores - examples['is_positive'])
    return 100 * float(np.abs(errors).sum()) / len(scores) if len(scores) else np.nan


def _score_groups(
    examples: np.ndarray, group_ids: np.ndarray
) -> Iterator[tuple[int, dict[str, float]]]:
    order = np.argsort(group_ids)
    unique_ids, starts = np.unique(group_ids[order], return_index=True)
    for group_id, group in zip(unique_ids.tolist(), np.split(examples[order], starts[1:])):
        if MIN_EXAMPLE_COUNT <= group['is_positive'].sum() <= len(group) - MIN_EXAMPLE_COUNT:
            yield group_id, _compute_ap_auc(np.nan_to_num(group['score']), group['is_positive'])


def _compute_ap_auc(scores: np.ndarray, is_positive: np.ndarray) -> dict[str, float]:
    """Non-interpolated AP and ROC AUC in percent. Equal scores share one threshold."""
    threshold_ids = np.unique(-scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(threshold_ids, m) for m in (is_positive, ~is_positive))
    true_positives, false_positives = positives.cumsum(), negatives.cumsum()
    recall = true_positives / positives.sum()
    precision = true_positives / (true_positives + false_positives)
    average_precision = np.diff(recall, prepend=0) @ precision
    auc = np.trapezoid(np.r_[0, recall], np.r_[0, false_positives / negatives.sum()])
    return {'AP': 100 * float(average_precision), 'AUC': 100 * float(auc)}
