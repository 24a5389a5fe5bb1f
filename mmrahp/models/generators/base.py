"""What every scene-graph model has in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModel, ImgDataPreprocessor
from mmengine.structures import InstanceData
from torch import Tensor

from mmrahp.encoders.base import EncoderModule, build_encoder
from mmrahp.models.classifiers import PairBatch, PredicateClassifier
from mmrahp.models.task_modules.ranking import rank_triplets
from mmrahp.models.vocabulary import (
    TASKS,
    CompiledVocabulary,
    MemoizingModule,
    PredictionRequest,
    Task,
)
from mmrahp.registry import CLASSIFIERS, MODELS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError


def build_data_preprocessor(cfg: Mapping[str, Any]) -> Any:
    preprocessor = MODELS.build(dict(cfg))
    is_deferred = hasattr(preprocessor, 'preprocess_batch')
    if isinstance(preprocessor, ImgDataPreprocessor) and not is_deferred:
        raise InputError(
            f'model.data_preprocessor: {cfg["type"]} would normalize the images that the encoder '
            'crops; use DetectorDataPreprocessor, which takes the same arguments'
        )
    return preprocessor


class SceneGraphGenerator(MemoizingModule, EncoderModule, BaseModel):
    """``inputs`` is a list of RGB uint8 images [3, H, W], as the pipeline resized them.

    Prediction does not modify the model. A sample may carry a ``request``, which replaces the
    model's vocabulary, task and ``top``, and ``features`` from :meth:`extract_features`.

    Args:
        vocabulary: ``Vocabulary.to_dict()`` of the training set. A config says ``None``, and the
            Runner fills it in.
        task: Whether boxes and labels (``'predcls'``), boxes (``'sgcls'``) or nothing
            (``'sgdet'``) is given at test time.
        top: Recall is exact up to this K.
        encoder: The config of the ``VisionLanguageEncoder`` that all components use.
        defaults: For the inferencer. ``threshold`` and ``given_boxes_threshold`` are the minimum
            relation scores with detected and with input boxes, which are relaxed for a graph with
            fewer than ``min_relations``. ``objects`` and ``predicates`` replace the trained names
            as the default vocabulary; ``extra_objects`` adds to it.
    """

    classifier: PredicateClassifier
    supported_tasks: Sequence[str] = TASKS
    #: The default of a request's ``predicates_per_pair``. The Open Images score takes 2.
    predicates_per_pair = 2
    #: Whether it detects and relates objects by any name, not only by the trained ones.
    open_objects = False
    #: Whether a PredCls result is independent of the names that no input box has.
    independent_objects = False

    def __init__(
        self,
        vocabulary: Mapping[str, Sequence[str]],
        task: Task,
        top: int = 100,
        encoder: dict | None = None,
        data_preprocessor: dict | None = None,
        defaults: dict | None = None,
    ) -> None:
        super().__init__(
            build_data_preprocessor({'type': 'BaseDataPreprocessor', **(data_preprocessor or {})})
        )
        if task not in self.supported_tasks:
            raise InputError(
                f'task {task!r} is not one of {", ".join(self.supported_tasks)}, '
                f'the tasks of {type(self).__name__}'
            )
        self.trained_vocabulary = self.vocabulary = Vocabulary.from_dict(vocabulary)
        self.task = task
        self.top = top
        self.encoder = build_encoder(encoder)
        defaults = defaults or {}
        self.threshold: float = defaults.get('threshold', 0.0)
        self.given_boxes_threshold: float = defaults.get('given_boxes_threshold', 0.0)
        self.min_relations: int = defaults.get('min_relations', 5)
        self.extra_objects: Sequence[str] = defaults.get('extra_objects', ())
        self.default_objects = [
            *defaults.get('objects', self.vocabulary.objects),
            *self.extra_objects,
        ]
        self.default_predicates = defaults.get('predicates', self.vocabulary.predicates)

    def build_classifier(self, cfg: dict, in_channels: int) -> PredicateClassifier:
        return CLASSIFIERS.build_with(
            cfg, in_channels=in_channels, vocabulary=self.vocabulary, encoder=self.encoder.cfg
        )

    def set_vocabulary(self, vocabulary: Mapping[str, Sequence[str]]) -> None:
        """Set the names for samples without a request. The Runner passes the test set's."""
        self.vocabulary = Vocabulary.from_dict(vocabulary)

    def compile_vocabulary(self, vocabulary: Vocabulary, task: Task) -> CompiledVocabulary:
        """Encode the names and prompts of ``vocabulary``, for any number of images."""
        if not self.open_objects and vocabulary.object_ids != self.trained_vocabulary.object_ids:
            raise InputError("this model's detector knows only the objects that it was trained on")

        def compile_components() -> CompiledVocabulary:
            with torch.autocast(self.encoder.device.type, enabled=False):
                return self.compile_components(vocabulary, task)

        if self.training or torch.is_grad_enabled():
            return compile_components()
        return self.memoize((vocabulary, task), compile_components)

    def compile_components(self, vocabulary: Vocabulary, task: Task) -> CompiledVocabulary:
        prompts = self.classifier.compile_vocabulary(vocabulary)
        return CompiledVocabulary(vocabulary, prompts=prompts)

    def get_request(self, sample: SceneGraphSample) -> PredictionRequest:
        """The sample's request, or else one with the model's configuration."""
        return sample.get('request') or PredictionRequest(
            self.compile_vocabulary(self.vocabulary, self.task),
            self.task,
            self.top,
            self.predicates_per_pair,
        )

    def forward(
        self, inputs: list[Tensor], data_samples: list[SceneGraphSample], mode: str = 'tensor'
    ) -> Any:
        """MMEngine's three modes: ``'loss'``, ``'predict'`` and ``'tensor'`` (the features)."""
        if mode not in ('loss', 'predict', 'tensor'):
            raise ValueError(f'mode {mode!r} is not one of loss, predict, tensor')
        step = {'loss': self.loss, 'predict': self.predict, 'tensor': self.extract_feat}[mode]
        return step(inputs, data_samples)

    @property
    def batch_size(self) -> int:
        """The number of images with which :meth:`extract_features` is fastest."""
        return 1

    def get_salience(self, predicate: str) -> float:
        """The weight with which a predicate competes for a pair in the default graph."""
        return 1.0

    def set_feature_caching(self, enabled: bool) -> None:
        """Set whether the features of images and their regions go through the feature cache."""
        self.classifier.cache_regions = enabled

    def extract_features(self, images: Sequence[Tensor], task: Task = 'sgdet') -> list[Any]:
        """Each image's features for any vocabulary. What ``task`` does not need may be deferred."""
        return [None] * len(images)

    def extract_feat(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> list[Any]:
        """Each sample's ``features``, extracted where it has none; None without pixels."""
        features = [sample.get('features') for sample in samples]
        missing = [i for i, image in enumerate(inputs) if image is not None and features[i] is None]
        for index, value in zip(
            missing, self.extract_features([inputs[i] for i in missing], self.task)
        ):
            features[index] = value
        return features

    @abstractmethod
    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]: ...

    @abstractmethod
    def predict(
        self, inputs: list[Tensor], samples: list[SceneGraphSample]
    ) -> list[SceneGraphSample]:
        """Answer each sample's :meth:`get_request`, through :meth:`classify`."""

    def classify(
        self, sample: SceneGraphSample, objects: InstanceData, pairs: Tensor, batch: PairBatch
    ) -> SceneGraphSample:
        """Score one image's ``pairs`` [n, 2], described by ``batch``, and add the prediction."""
        request = self.get_request(sample)
        batch.vocabulary = request.vocabulary
        output = self.classifier.predict(batch)
        if request.keep_scored_pairs:
            sample.scored_pairs = (pairs, batch, output)
        return self.add_prediction(sample, objects, pairs, self.classifier.probabilities(output))

    def add_prediction(
        self, sample: SceneGraphSample, objects: InstanceData, pairs: Tensor, probabilities: Tensor
    ) -> SceneGraphSample:
        """Rank the triplets, and map the boxes to the original image.

        Args:
            objects: ``bboxes`` [m, 4] in pixels of the input, ``labels`` and ``scores`` [m].
            pairs: [n, 2].
            probabilities: [n, predicates].
        """
        request, boxes = self.get_request(sample), objects.bboxes.float()
        if request.task == 'sgdet':
            boxes = boxes / boxes.new_tensor(sample.get('scale_factor', (1, 1))).repeat(2)
        else:
            boxes = boxes.new_tensor(sample.ori_bboxes).reshape(-1, 4)
        scores = objects.scores.float()
        sample.pred_instances = InstanceData(bboxes=boxes, labels=objects.labels, scores=scores)
        sample.pred_relations = rank_triplets(
            pairs, probabilities, scores, request.top, request.predicates_per_pair
        )
        return sample
