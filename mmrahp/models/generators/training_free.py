"""Predicate classification without training: the paper's Table 8."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from mmrahp.models.classifiers import PairBatch, PromptClassifier
from mmrahp.models.detectors import get_input_objects
from mmrahp.models.generators.base import SceneGraphGenerator
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.task_modules.ranking import list_all_pairs
from mmrahp.models.vocabulary import Task
from mmrahp.registry import MODELS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.utils.errors import InputError


@MODELS.register_module()
class TrainingFree(SceneGraphGenerator):
    """Scores all pairs of the input objects. A prompt classifier gets R = U, the union feature.

    Args:
        novel_only: Predict only the novel predicates, as RECODE does among its 24.
        cache_crops: Keep the encoder's region features in the feature cache.
    """

    open_objects = True
    supported_tasks = ('predcls',)

    def __init__(
        self,
        vocabulary: Mapping[str, Sequence[str]],
        classifier: dict,
        novel_only: bool = False,
        cache_crops: bool = False,
        task: Task = 'predcls',
        **base: Any,
    ) -> None:
        super().__init__(vocabulary, task, **base)
        self.novel_only = novel_only
        self.classifier = self.build_classifier(classifier, in_channels=0)
        self.classifier.cache_regions = cache_crops

    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]:
        raise InputError('a training-free model has nothing to train; run tools/test.py on it')

    def predict(
        self, inputs: list[Tensor], samples: list[SceneGraphSample]
    ) -> list[SceneGraphSample]:
        for image, sample in zip(inputs, samples):
            vocabulary, objects = self.get_request(sample).vocabulary, get_input_objects(sample)
            pairs = list_all_pairs(len(objects), objects.bboxes.device)
            head_inputs = RelationInputs.from_samples([sample], [objects], [pairs], vocabulary)
            features = objects.bboxes.new_zeros(len(pairs), 0)
            batch = PairBatch.from_inputs(features, [image], head_inputs)
            if isinstance(self.classifier, PromptClassifier):
                batch.features = self.classifier.get_union_features(batch)
            output = self.classifier.predict(batch)
            if self.novel_only:
                output.logits[:, vocabulary.names.base_predicate_ids] = -float('inf')
            self.add_prediction(sample, objects, pairs, self.classifier.probabilities(output))
        return samples
