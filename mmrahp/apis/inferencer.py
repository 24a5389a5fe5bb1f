"""From images and a vocabulary to scene graphs."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from mmrahp.apis import postprocessing
from mmrahp.apis.explanation import PairEvidence
from mmrahp.apis.inputs import (
    Boxes,
    Names,
    build_sample,
    parse_boxes,
    resolve_vocabulary,
    validate_object_names,
    validate_options,
    validate_task,
)
from mmrahp.apis.models import build_test_resize, load_generator, parse_device
from mmrahp.models.classifiers import RAHPClassifier
from mmrahp.models.detectors.huggingface import HuggingFaceDetector, load_detector
from mmrahp.models.vocabulary import PredictionRequest, Task
from mmrahp.prompts.bank_file import FilePromptBank
from mmrahp.structures.graph import UNLABELED, SceneGraph, SceneObject, get_task, reindex_graph
from mmrahp.structures.names import read_names
from mmrahp.structures.photos import MIN_SIDE, ImageSource, decode_image
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

# The default graph is selected from this many top-ranked triplets.
CANDIDATE_COUNT = 400


@dataclass(frozen=True)
class ImageFeatures:
    """What :meth:`SceneGraphInferencer.look` extracts from an image. It serves any vocabulary.

    Attributes:
        size: (width, height) of the upright image.
        source: Its path, or its pixels if it has none.
        image: The model's input, uint8 [3, H, W].
        features: The result of the model's ``extract_features``.
        detector_features: That of the inferencer's ``detector``, unless it was deferred.
    """

    size: tuple[int, int]
    source: Path | Image.Image
    image: Tensor = field(repr=False)
    features: Any = field(repr=False)
    detector_features: Any = field(default=None, repr=False)


class SceneGraphInferencer:
    """Predicts scene graphs. A result depends on its arguments alone, so threads may share one.

    A call runs :meth:`preprocess`, :meth:`forward` and :meth:`postprocess`.

    Example:
        >>> graph = SceneGraphInferencer()('image.jpg', predicates='riding, holding, next to')
        >>> graph.triplets()

    Args:
        model: A builtin model's name or a checkpoint; the default model if None.
        device: Such as ``'cpu'`` or ``'cuda:1'``; a GPU if None and there is one.
        bank: A prompt bank file. Its names become the default vocabulary.
        repeatable: Make an image's result independent of the batch size, at some cost on a GPU.
        detector: A transformers object detector, as a Hub repository or a directory. It replaces
            the model's own, and a closed-set one's classes become the default object names.

    Attributes:
        vocabulary: The default names.
        threshold: The minimum score of a relation in the default graph.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        device: str | torch.device | None = None,
        bank: str | Path | None = None,
        repeatable: bool = False,
        detector: str | Path | None = None,
    ) -> None:
        self.device = parse_device(device)
        with torch.inference_mode(False):
            self.model = load_generator(model, bank, repeatable).to(self.device)
            self.detector: HuggingFaceDetector | None = None
            if detector is not None:
                validate_task(self.model, 'predcls')
                self.detector = load_detector(str(detector), self.device)
        self.threshold = self.model.threshold
        objects = read_names(self.model.default_objects)
        self.vocabulary = Vocabulary(objects, self.model.default_predicates)
        self._resize = build_test_resize(self.model.cfg)
        self._model_id = uuid.uuid4()
        if bank is not None:
            if not isinstance(self.model.classifier, RAHPClassifier):
                raise InputError(f"{bank}: this model's classifier takes no prompt bank")
            self.model.classifier.bank = file = FilePromptBank(bank)
            objects = (self.model.open_objects and file.objects) or objects
            self.vocabulary = Vocabulary(objects, file.predicates)
        if self.detector and self.detector.class_names:
            self.vocabulary = Vocabulary(self.detector.class_names, self.vocabulary.predicates)

    @overload
    def __call__(
        self,
        inputs: ImageSource,
        objects: Names | None = ...,
        predicates: Names | None = ...,
        top: int | None = ...,
        threshold: float | None = ...,
        boxes: Boxes | None = ...,
        predicates_per_pair: int = ...,
    ) -> SceneGraph: ...

    @overload
    def __call__(
        self,
        inputs: list[ImageSource],
        objects: Names | None = ...,
        predicates: Names | None = ...,
        top: int | None = ...,
        threshold: float | None = ...,
        boxes: Sequence[Boxes | None] | None = ...,
        predicates_per_pair: int = ...,
    ) -> list[SceneGraph]: ...

    def __call__(
        self,
        inputs: Any,
        objects: Names | None = None,
        predicates: Names | None = None,
        top: int | None = None,
        threshold: float | None = None,
        boxes: Any = None,
        predicates_per_pair: int = 1,
    ) -> SceneGraph | list[SceneGraph]:
        """A graph for one image, or a list of graphs for a list of images.

        An image is a path, a file's bytes, a PIL image or an RGB array. With a list, ``boxes``
        holds one list of objects for each image. :meth:`describe` explains the other arguments.
        """
        names = [None if value is None else read_names(value) for value in (objects, predicates)]
        options = names[0], names[1], top, threshold
        if isinstance(inputs, ImageSource) or not isinstance(inputs, Iterable):
            boxes = parse_boxes(boxes)
            [scene] = self.extract_features([inputs], get_task(boxes))
            return self.describe(scene, *options, boxes, predicates_per_pair)
        images = list(inputs)
        if boxes is not None and len(boxes) != len(images):
            raise InputError(f'boxes: {len(boxes)} lists of objects for {len(images)} images')
        boxes = None if boxes is None else list(map(parse_boxes, boxes))
        task: Task = 'predcls' if boxes and {*map(get_task, boxes)} == {'predcls'} else 'sgdet'
        batches = map(
            partial(self.extract_features, task=task),
            batched(images, self.model.batch_size, strict=False),
        )
        return [
            self.describe(features, *options, image_boxes, predicates_per_pair)
            for features, image_boxes in zip(
                chain.from_iterable(batches), boxes or [None] * len(images)
            )
        ]

    def look(self, image: ImageSource) -> ImageFeatures:
        """Run the slow step, which does not depend on the vocabulary."""
        return self.extract_features([image])[0]

    @torch.no_grad()
    def extract_features(
        self, images: Sequence[ImageSource], task: Task = 'sgdet'
    ) -> list[ImageFeatures]:
        """As :meth:`look`, for a batch. What ``task`` does not need may be deferred."""
        decoded = [decode_image(image, MIN_SIDE) for image in images]
        tensors = self.preprocess([item.image for item in decoded])
        features = self.model.extract_features(tensors, 'predcls' if self.detector else task)
        return [
            ImageFeatures(
                item.size,
                item.path or item.image,
                tensor,
                image_features,
                self._extract_detector_features(tensor) if task == 'sgdet' else None,
            )
            for item, tensor, image_features in zip(decoded, tensors, features)
        ]

    def _extract_detector_features(self, image: Tensor) -> Any:
        return self.detector.extract_features(to_pil_image(image)) if self.detector else None

    def preprocess(self, images: Sequence[Image.Image]) -> list[Tensor]:
        """Decoded images -> the model's inputs, uint8 [3, H, W], as its test pipeline has them."""
        arrays = (np.array(self._resize(image)) for image in images)
        tensors = [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]
        return self.model.data_preprocessor(dict(inputs=tensors), False)['inputs']

    def describe(
        self,
        scene: ImageFeatures,
        objects: Names | None = None,
        predicates: Names | None = None,
        top: int | None = None,
        threshold: float | None = None,
        boxes: Boxes | None = None,
        predicates_per_pair: int = 1,
    ) -> SceneGraph:
        """Predict the graph of an image whose features are extracted.

        Args:
            objects, predicates: Lists of names, comma-separated strings, or files.
            top: Return the ``top`` best relations, as for evaluation. Without it, the graph is
                thresholded and deduplicated.
            threshold: The minimum score of a relation. If None, the model's own applies, and is
                relaxed for an image with few relations above it.
            boxes: The objects to relate, which are returned unchanged; nothing is detected. They
                are ``SceneObject``s, dicts with ``box`` and optionally ``label`` and ``score``, or
                an array [n, 4]. One without a label gets the best of ``objects`` (SGCls). Their
                scores multiply their relations' scores.
            predicates_per_pair: The maximum number of predicates for each ordered pair.
        """
        boxes = parse_boxes(boxes)
        has_scores = any(item.score is not None for item in boxes or ())
        # Scored boxes lower their relations' scores as detected ones do.
        task = 'sgdet' if has_scores else get_task(boxes)
        selection = self.build_selection(top, threshold, predicates_per_pair, task)
        has_labels = any(item.label != UNLABELED for item in boxes or ())
        if get_task(boxes) == 'sgcls' and (has_labels or has_scores):
            # In SGCls a model replaces all labels and scores, so the missing ones come first.
            sample = self.forward(scene, objects, predicates, boxes, top=1)
            boxes = postprocessing.read_objects(sample, boxes)
        sample = self.forward(
            scene, objects, predicates, boxes, top or CANDIDATE_COUNT, predicates_per_pair
        )
        return self.postprocess(scene, sample, boxes, selection)

    def build_selection(
        self,
        top: int | None = None,
        threshold: float | None = None,
        predicates_per_pair: int = 1,
        task: Task = 'sgdet',
    ) -> postprocessing.Selection:
        """Validate these options of :meth:`describe`, and fill in the model's threshold."""
        validate_options(top, threshold, predicates_per_pair)
        min_score = threshold or 0
        default = self.model.given_boxes_threshold if task == 'predcls' else self.threshold
        if threshold is None and top is None:
            threshold, min_score = default, default * postprocessing.RELAXED_THRESHOLD_RATIO
        return postprocessing.Selection(
            top,
            threshold or 0,
            min_score,
            predicates_per_pair,
            default,
            self.model.get_salience,
            self.model.min_relations,
        )

    @torch.no_grad()
    def forward(
        self,
        scene: ImageFeatures,
        objects: Names | None = None,
        predicates: Names | None = None,
        boxes: Sequence[SceneObject] | None = None,
        top: int = CANDIDATE_COUNT,
        predicates_per_pair: int = 1,
    ) -> SceneGraphSample:
        """Run the model, and return the sample with its ranked triplets."""
        defaults = self.vocabulary
        if boxes is None and self.detector:
            if objects is not None:
                defaults = Vocabulary(read_names(objects), defaults.predicates)
            validate_object_names(self.model, defaults.objects)
            features = scene.detector_features or self._extract_detector_features(scene.image)
            boxes = self.detector.detect(features, defaults.objects, scene.size)
        task = get_task(boxes)
        validate_task(self.model, task)
        names = resolve_vocabulary(self.model, defaults, objects, predicates, boxes)
        sample = build_sample(scene.image, scene.size, names, boxes)
        vocabulary = self.model.compile_vocabulary(names, task)
        sample.request = PredictionRequest(vocabulary, task, top, predicates_per_pair, True)
        sample.features = scene.features
        return self.model.predict([scene.image], [sample])[0]

    def postprocess(
        self,
        scene: ImageFeatures,
        sample: SceneGraphSample,
        boxes: Sequence[SceneObject] | None,
        selection: postprocessing.Selection,
    ) -> SceneGraph:
        """Select the graph from the result of :meth:`forward`."""
        objects = postprocessing.read_objects(sample, boxes)
        ranked = postprocessing.read_relations(sample, self.model.trained_vocabulary)
        distinct, relations = set(range(len(objects))), ranked
        if boxes is None:
            names = sample.request.vocabulary.names.objects
            distinct = postprocessing.deduplicate_objects(objects, names, self.model.encoder)
            if selection.top is None:
                relations = [r for r in ranked if {r.subject, r.object} <= distinct]
        relations = selection.select_relations(relations, objects)
        if boxes is None:
            distinct &= selection.select_isolated_objects(objects, relations)
        graph = SceneGraph(
            str(scene.source) if isinstance(scene.source, Path) else None,
            *scene.size,
            *reindex_graph(objects, relations, distinct),
            renderer=partial(_draw_graph, scene.source),
            evidence=PairEvidence.from_sample(self._model_id, sample, objects, relations),
        )
        if not relations and (boxes is None or len(boxes) > 1):
            graph.empty_reason = selection.explain_empty_graph(ranked)
        return graph

    def explain(
        self, scene: ImageFeatures, graph: SceneGraph, index: int, predicates: Names | None = None
    ) -> list[tuple[str, float]]:
        """The region prompts that were selected for a graph's relation, with their cosines.

        A graph from another source, such as a file, is first scored again as PredCls with
        ``predicates``.
        """
        if not isinstance(self.model.classifier, RAHPClassifier):
            return []
        relation, evidence = graph.relations[index], graph.evidence
        if not (evidence and evidence.covers(self._model_id, graph, relation)):
            sample = self.forward(scene, None, predicates, graph.objects, top=1)
            evidence = PairEvidence.from_sample(self._model_id, sample, graph.objects, [relation])
        return evidence.explain(self.model, graph, relation) if evidence else []


def _draw_graph(image: Path | Image.Image, graph: SceneGraph) -> Image.Image:
    from mmrahp.visualization import draw_graph

    return draw_graph(image, graph)
