"""Top-1 classification accuracy."""

from collections.abc import Sequence

from mmengine.evaluator import BaseMetric

from mmrahp.registry import METRICS


@METRICS.register_module()
class Top1Accuracy(BaseMetric):
    """The model's accuracy and zero-shot CLIP's on the same images, in percent."""

    default_prefix = ''

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        for gt_label, pred in zip(data_batch['labels'].tolist(), data_samples):
            self.results.append((pred['label'] == gt_label, pred['zero_shot_label'] == gt_label))

    def compute_metrics(self, results: list[tuple[bool, bool]]) -> dict[str, float]:
        tuned, zero_shot = (100 * sum(correct) / len(results) for correct in zip(*results))
        return dict(accuracy=tuned, zero_shot=zero_shot)
