"""A scene-graph model assembled from any detector, relation head and predicate classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmrahp.models.classifiers import PairBatch
from mmrahp.models.detectors import Detections, get_input_objects
from mmrahp.models.generators.base import SceneGraphGenerator, build_data_preprocessor
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.task_modules.ranking import get_pair_indices, list_all_pairs
from mmrahp.models.vocabulary import CompiledVocabulary, PredictionRequest, Task
from mmrahp.registry import DETECTORS, MODELS, RELATION_HEADS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary

# The summed predicate loss is divided by this typical relation count for each image.
RELATIONS_PER_IMAGE = 8


def build_detector(cfg: dict, vocabulary: Vocabulary, data_preprocessor: dict | None) -> Any:
    """Build a detector, with a ``data_preprocessor`` whose defaults are its own."""
    detector = DETECTORS.build_with(cfg, vocabulary=vocabulary)
    detector.data_preprocessor = build_data_preprocessor(
        {**detector.data_preprocessor_cfg, **(data_preprocessor or {})}
    )
    return detector


@MODELS.register_module()
class TwoStageGenerator(SceneGraphGenerator):
    """Detects objects, then scores every ordered pair. It trains on all pairs of annotated boxes.

    A training sample needs no pixels: its labels and boxes then train the relation head alone.

    Args:
        box_jitter: The standard deviation of the noise that training adds to a box's edges, as a
            fraction of its sides.
        base: The other arguments of :class:`SceneGraphGenerator`.
    """

    detector: Any
    relation_head: Any

    def __init__(
        self,
        vocabulary: Mapping[str, Sequence[str]],
        detector: dict,
        relation_head: dict,
        classifier: dict,
        task: Task = 'sgdet',
        box_jitter: float = 0.0,
        data_preprocessor: dict | None = None,
        **base: Any,
    ) -> None:
        super().__init__(vocabulary, task, **base)
        self.box_jitter = box_jitter
        self.detector = build_detector(detector, self.vocabulary, data_preprocessor)
        self.data_preprocessor = self.detector.data_preprocessor
        self.open_objects = self.detector.open_vocabulary
        self.relation_head = RELATION_HEADS.build_with(relation_head, **self.get_head_arguments())
        self.classifier = self.build_classifier(classifier, self.relation_head.out_dim)

    def get_head_arguments(self) -> dict[str, Any]:
        """The values that the relation head's constructor may take."""
        in_channels = self.detector.feature_dim
        return dict(in_channels=in_channels, vocabulary=self.vocabulary, encoder=self.encoder.cfg)

    def compile_components(self, vocabulary: Vocabulary, task: Task) -> CompiledVocabulary:
        unsplit = Vocabulary(vocabulary.objects, vocabulary.predicates)
        return CompiledVocabulary(
            vocabulary,
            queries=self.detector.compile_vocabulary(
                vocabulary if self.training else unsplit, task
            ),
            embeddings=self.relation_head.compile_vocabulary(vocabulary),
            prompts=self.classifier.compile_vocabulary(vocabulary),
        )

    @property
    def batch_size(self) -> int:
        return self.detector.batch_size

    def set_feature_caching(self, enabled: bool) -> None:
        super().set_feature_caching(enabled)
        self.detector.set_feature_caching(enabled)

    def extract_features(self, images: Sequence[Tensor], task: Task = 'sgdet') -> list[Any]:
        return self.detector.extract_features(images)

    def detect(
        self, image: Tensor, features: Any, sample: SceneGraphSample, request: PredictionRequest
    ) -> Detections:
        """One image's objects at test time, with the relation head's ``context``."""
        return self.detector.detect(features, request.vocabulary.queries, sample, request.task)

    def select_pairs(self, objects: InstanceData) -> Tensor:
        """The pairs [n, 2] to score at test time."""
        return list_all_pairs(objects.labels.shape[0], objects.labels.device)

    def relate(self, images: Sequence[Tensor], inputs: RelationInputs) -> PairBatch:
        """Run the relation head, and return the classifier's input."""
        return PairBatch.from_inputs(self.relation_head(inputs), images, inputs)

    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]:
        vocabulary = self.compile_vocabulary(self.vocabulary, 'predcls')
        features = self.extract_feat(inputs, samples)
        losses = self.detector.compute_losses(features, samples)
        objects, pairs, targets = [], [], []
        for image_features, sample in zip(features, samples):
            relations = sample.gt_relations
            sample = self._jitter_boxes(sample) if self.box_jitter else sample
            if image_features is None:
                instances = get_input_objects(sample)
            else:
                detect = self.detector.detect
                instances = detect(image_features, vocabulary.queries, sample, 'predcls').objects
            count = len(instances)
            objects.append(instances)
            pairs.append(list_all_pairs(count, instances.labels.device))
            targets.append(
                instances.scores.new_zeros(len(pairs[-1]), len(self.vocabulary.predicates))
            )
            targets[-1][get_pair_indices(relations.pairs, count), relations.labels] = 1
        batch = self.relate(
            inputs, RelationInputs.from_samples(samples, objects, pairs, vocabulary)
        )
        normalizer = RELATIONS_PER_IMAGE * len(samples)
        output = self.classifier(batch)
        return self.classifier.loss(batch, output, torch.cat(targets), normalizer) | losses

    def _jitter_boxes(self, sample: SceneGraphSample) -> SceneGraphSample:
        boxes, labels = sample.gt_instances.bboxes, sample.gt_instances.labels
        noise = torch.randn_like(boxes) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        limits = boxes.new_tensor(sample.img_shape[::-1]).repeat(2)
        boxes = (boxes + self.box_jitter * noise).clamp(min=0).minimum(limits)
        return sample.new(gt_instances=InstanceData(bboxes=boxes, labels=labels))

    def predict(
        self, inputs: list[Tensor], samples: list[SceneGraphSample]
    ) -> list[SceneGraphSample]:
        for image, sample, features in zip(inputs, samples, self.extract_feat(inputs, samples)):
            request = self.get_request(sample)
            objects, context = self.detect(image, features, sample, request)
            pairs = [self.select_pairs(objects)]
            head_inputs = RelationInputs.from_samples(
                [sample], [objects], pairs, request.vocabulary, context
            )
            self.predict_relations(image, sample, head_inputs)
        return samples

    def predict_relations(
        self, image: Tensor, sample: SceneGraphSample, inputs: RelationInputs
    ) -> None:
        """Add the prediction to one ``sample``, given its detected objects."""
        self.classify(sample, inputs.objects[0], inputs.pairs[0], self.relate([image], inputs))
