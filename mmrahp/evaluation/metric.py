"""The scene-graph metrics for MMEngine's Runner."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from mmrahp.evaluation.samples import get_constrained_prediction, get_ground_truth, get_prediction
from mmrahp.evaluation.scorer import ImageResult, Scorer
from mmrahp.evaluation.zero_shot import ZeroShotFilter
from mmrahp.registry import DATASETS, METRICS
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_data_dir


@METRICS.register_module()
class SceneGraphMetric(BaseMetric):
    """The metrics of `mmrahp evaluate --predicates`, with the dataset's vocabulary and split.

    Args:
        task: 'PredCls', 'SGCls' or 'SGDet'; by default inferred from the predictions.
        open_images: Whether to add the Open Images score.
        zero_shot: Adds zR@K. A file under ``$MMRAHP_DATA`` that lists the unseen triplets, or the
            config of the training dataset, whose triplets are the seen ones.
        plot: The output path for a bar chart of each predicate's recall.
        prefix: The prefix of the metric names.
        classwise: Whether to log the per-predicate table and add keys such as
            ``per_predicate/on/R@50``.
    """

    default_prefix = ''

    def __init__(
        self,
        task: str | None = None,
        open_images: bool = False,
        zero_shot: str | dict | None = None,
        plot: str | None = None,
        prefix: str | None = None,
        classwise: bool = False,
    ) -> None:
        super().__init__(prefix=prefix)
        self.task, self.open_images, self.zero_shot = task, open_images, zero_shot
        self.plot, self.classwise = plot, classwise

    @cached_property
    def scorer(self) -> Scorer:
        vocabulary = Vocabulary.from_dict(self.dataset_meta['vocabulary'])
        return Scorer(vocabulary, self.task, self.open_images, self._load_zero_shot(vocabulary))

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        # Exactly one result for each sample: MMEngine drops a sampler's padding by count.
        self.results.extend(
            self.scorer.match(get_ground_truth(s), get_prediction(s), get_constrained_prediction(s))
            for s in data_samples
        )

    def compute_metrics(self, results: list[ImageResult]) -> dict[str, float]:
        report = self.scorer.report(results)
        print_log(f'{report}\n', 'current')
        if self.plot:
            report.save_plot(self.plot)
        if not self.classwise:
            return report.metrics
        print_log(f'Per-predicate results\n{report.format_predicate_table()}\n', 'current')
        return report.metrics | {
            f'per_predicate/{predicate.name}/{key}': value
            for predicate in report.predicates
            for key, value in predicate.metrics.items()
        }

    def _load_zero_shot(self, vocabulary: Vocabulary) -> ZeroShotFilter | None:
        if self.zero_shot is None:
            return None
        if isinstance(self.zero_shot, str):
            return ZeroShotFilter.from_file(get_data_dir() / self.zero_shot, vocabulary)
        table = DATASETS.build({**self.zero_shot, 'pipeline': []}).table
        class_names = (table.vocabulary.objects, table.vocabulary.predicates)
        if class_names != (vocabulary.objects, vocabulary.predicates):
            raise InputError('the `zero_shot` dataset and the test set differ in their vocabulary')
        return ZeroShotFilter(table.get_label_triplets(), are_seen=True)
