"""Scoring an inferencer's graphs on one test set."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from tqdm import tqdm

from mmrahp.apis.inferencer import ImageFeatures, SceneGraphInferencer
from mmrahp.evaluation.files import convert_prediction
from mmrahp.evaluation.scorer import ImageResult, Scorer
from mmrahp.models.vocabulary import Task
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.graph import SceneGraph, is_outside_image
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.files import read_json
from mmrahp.utils.resources import configs_dir

NAMES_DIRECTORY = configs_dir() / '_base_' / 'names'


@dataclass(frozen=True)
class Evaluation:
    """One model on one test set. Each pass reads the image features from the feature cache.

    Attributes:
        ground_truth: Its labels index ``vocabulary``.
    """

    inferencer: SceneGraphInferencer
    ground_truth: Sequence[Annotation]
    vocabulary: Vocabulary

    def predict_graphs(
        self, task: Task, shuffle_images: bool = False, **options: Any
    ) -> Iterator[SceneGraph]:
        """Each image's graph. ``options`` are those of ``describe``.

        Args:
            shuffle_images: Give each image's boxes the features of the next image.
        """
        scenes: Iterator[ImageFeatures] = (
            self.inferencer.extract_features([annotation.image], task)[0]
            for annotation in tqdm(self.ground_truth, task, leave=False, delay=5, disable=None)
        )
        if shuffle_images:
            first = next(scenes)
            scene_pairs = pairwise(chain([first], scenes, [first]))
            scenes = (replace(scene, features=other.features) for scene, other in scene_pairs)
        options.setdefault('objects', self.vocabulary.objects)
        options.setdefault('predicates', self.vocabulary.predicates)
        for annotation, scene in zip(self.ground_truth, scenes):
            boxes = annotation.to_graph(self.vocabulary).objects if task == 'predcls' else None
            # A dataset only warns about a box outside its image, which `describe` rejects.
            for item in boxes or ():
                if is_outside_image(item.box, scene.size):
                    item.box = tuple(np.clip(item.box, 0, scene.size * 2).tolist())
            yield self.inferencer.describe(scene, boxes=boxes, **options)

    def convert_graphs(self, graphs: Iterable[SceneGraph]) -> Iterator[Annotation]:
        ids = NameIds(self.vocabulary.objects), NameIds(self.vocabulary.predicates)
        return (convert_prediction(graph, *ids)[0] for graph in graphs)

    def match_graphs(self, graphs: Iterable[SceneGraph]) -> list[ImageResult]:
        match = Scorer(self.vocabulary).match
        return list(map(match, self.ground_truth, self.convert_graphs(graphs)))

    def compute_metrics(self, results: Sequence[ImageResult]) -> dict[str, float]:
        return Scorer(self.vocabulary).report(results).metrics

    def compute_recall(self, task: Task, shuffle_images: bool = False) -> dict[str, float]:
        """The metrics of each image's best 100 relations."""
        graphs = self.predict_graphs(task, shuffle_images, top=100)
        return self.compute_metrics(self.match_graphs(graphs))

    def reword_names(self, add_distractors: bool = False) -> Evaluation:
        """The same test set with other words for VRD's names, and optionally more predicates."""
        renames = read_json(NAMES_DIRECTORY / 'vrd_reworded.json')
        objects, predicates = (
            [renames[kind].get(name, name) for name in getattr(self.vocabulary, kind)]
            for kind in ('objects', 'predicates')
        )
        distractors = renames['distractors'] if add_distractors else []
        return replace(self, vocabulary=Vocabulary(objects, predicates + distractors))


def concatenate_examples(results: Iterable[ImageResult]) -> np.ndarray:
    """All images' triplets that are labeled true or false, as ``EXAMPLE_DTYPE``."""
    return np.concatenate([result.examples for result in results if result.examples is not None])
