"""Write a test run's predictions as scene-graph JSON Lines."""

from collections.abc import Sequence
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from mmrahp.evaluation.samples import CONSTRAINED_KEY, get_constrained_prediction, get_prediction
from mmrahp.registry import METRICS
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.jsonl import serialize_graph
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.files import get_base_directory
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES, OutputGuard


@METRICS.register_module()
class PredictionWriter(BaseMetric):
    """Gathers the predictions of all ranks, and writes one line per image in dataset order.

    Like MMEngine's ``DumpResults``, it is a metric that returns no values.

    Args:
        out_file_path: The JSON Lines file.
        overwrite: As for `OutputGuard`.
    """

    default_prefix = ''

    def __init__(self, out_file_path: str, overwrite: bool = False) -> None:
        super().__init__()
        self.path, self.guard = out_file_path, OutputGuard(overwrite)
        self.guard.check(out_file_path, JSON_LINES_SUFFIXES)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results.extend(
            (get_prediction(s), get_constrained_prediction(s)) for s in data_samples
        )

    def compute_metrics(self, results: list[tuple[Annotation, Annotation | None]]) -> dict:
        vocabulary = Vocabulary.from_dict(self.dataset_meta['vocabulary'])
        base_directory = get_base_directory(self.path)
        with self.guard.open(self.path) as file:
            for prediction, constrained in results:
                graph = prediction.to_graph(vocabulary)
                if constrained is not None:
                    relations = constrained.to_graph(vocabulary).relations
                    graph.extra[CONSTRAINED_KEY] = [relation.to_dict() for relation in relations]
                file.write(serialize_graph(graph, base_directory))
        print_log(f'Wrote the predictions for {len(results):,} images to {self.path}', 'current')
        return {}
