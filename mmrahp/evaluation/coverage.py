"""Which metrics a file of predictions supports, given how much of each ranking it holds."""

from dataclasses import dataclass

import numpy as np

from mmrahp.evaluation.matching import RECALL_KS
from mmrahp.evaluation.open_images import METRIC_KEYS, PREDICATES_PER_PAIR
from mmrahp.evaluation.report import Report
from mmrahp.structures.annotation import Annotation

# A triplet is packed into one integer, with its predicate id in the low bits.
_PREDICATE_BITS = 24


@dataclass
class RankingCoverage:
    """Statistics of the predictions that were scored.

    Attributes:
        predicates_per_pair: The maximum number of distinct predicates of an ordered pair.
        max_pair_count: The maximum number of ranked ordered pairs of an image.
        has_unranked_pairs: Whether some image has objects for more pairs than that image ranks.
    """

    predicates_per_pair: int = 0
    max_pair_count: int = 0
    has_unranked_pairs: bool = False

    def add_prediction(self, prediction: Annotation) -> None:
        object_count = len(prediction.labels)
        keys = prediction.relations @ (object_count << _PREDICATE_BITS, 1 << _PREDICATE_BITS, 1)
        keys.sort()
        pairs = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]]) >> _PREDICATE_BITS
        rank_in_pair = np.arange(len(pairs)) - pairs.searchsorted(pairs)
        pair_count = len(pairs) - int(np.count_nonzero(rank_in_pair))
        self.predicates_per_pair = max(
            self.predicates_per_pair, int(rank_in_pair.max(initial=-1)) + 1
        )
        self.max_pair_count = max(self.max_pair_count, pair_count)
        self.has_unranked_pairs |= pair_count < object_count * (object_count - 1)

    def restrict_report(self, report: Report) -> None:
        """Remove the metrics that the predictions cannot support, and note those they limit."""
        metrics, notes, per_pair = report.metrics, report.notes, self.predicates_per_pair
        if per_pair <= 1:
            for key in [key for key in metrics if key.rpartition('/')[2].startswith('ng')]:
                del metrics[key]
        if not per_pair:
            notes.append(
                'The predictions contain no relation; check their threshold and vocabulary.'
            )
            return
        if per_pair == 1:
            notes.append(
                'No recall without the graph constraint: the predictions contain one predicate '
                'per pair (see predict --predicates-per-pair).'
            )
        elif per_pair < len(report.predicates):
            notes.append(
                f'ngR and ngmR count at most {per_pair} predicates per pair, as predicted.'
            )
        # At a recall of 100, a second predicate could add no match.
        if per_pair < PREDICATES_PER_PAIR and metrics.get('pooled_R@50', 100) < 100:
            for key in METRIC_KEYS:
                del metrics[key]
            notes.append(
                f'No Open Images score: it needs {PREDICATES_PER_PAIR} predicates per pair.'
            )
        truncated_ks = [k for k in RECALL_KS if k > self.max_pair_count and metrics[f'R@{k}'] < 100]
        if truncated_ks and self.has_unranked_pairs:
            notes.append(
                f'From K = {truncated_ks[0]}, R and mR are lower bounds: no image ranks more than '
                f'{self.max_pair_count} of its pairs (see predict --top).'
            )
