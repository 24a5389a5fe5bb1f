"""MMEngine's Visualizer for scene-graph samples."""

from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.visualization import Visualizer
from PIL import Image

from mmrahp.evaluation.matching import rank_relations
from mmrahp.evaluation.samples import (
    Sample,
    get_constrained_prediction,
    get_ground_truth,
    get_prediction,
)
from mmrahp.registry import VISUALIZERS
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard
from mmrahp.visualization.diagram import MAX_RELATIONS
from mmrahp.visualization.rendering import draw_columns, save_visualization


@VISUALIZERS.register_module()
class SceneGraphVisualizer(Visualizer):
    """Draws a sample's ground truth and prediction side by side.

    Args:
        name: The instance name; the Runner passes its experiment name.
        max_pred_relations: The number of top predicted relations to draw, under the graph
            constraint. At most 100 are ranked.
        **kwargs: MMEngine's, such as ``vis_backends`` and ``save_dir``.
    """

    #: The dataset's ``metainfo``. Unlike MMEngine's property, it is kept on every rank.
    dataset_meta: dict | None = None

    def __init__(
        self, name: str = 'visualizer', max_pred_relations: int = 10, **kwargs: Any
    ) -> None:
        if type(max_pred_relations) is not int or max_pred_relations < 1:
            raise InputError(
                f'max_pred_relations must be a positive integer, not {max_pred_relations!r}'
            )
        super().__init__(name, **kwargs)
        self.max_pred_relations = max_pred_relations

    def add_datasample(
        self,
        name: str,
        image: np.ndarray | None,
        data_sample: SceneGraphSample,
        draw_gt: bool = True,
        draw_pred: bool = True,
        pred_score_thr: float = 0.0,
        out_file: str | None = None,
        step: int = 0,
        guard: OutputGuard | None = None,
    ) -> None:
        """Draw a sample, and write it to ``out_file`` or else to the backends.

        Args:
            image: RGB, shape [H, W, 3]; None for a blank background. It is the original image if
                the sample has a prediction, and otherwise the pipeline's output.
            pred_score_thr: The minimum score of a drawn relation.
            out_file: A JPEG file.
            guard: Protects ``out_file``; by default one without ``overwrite``.
        """
        if not self.dataset_meta:
            raise InputError("set the visualizer's dataset_meta to the dataset's metainfo")
        vocabulary = Vocabulary.from_dict(self.dataset_meta['vocabulary'])
        sample, annotations = data_sample.to_dict(), {}
        has_prediction = 'pred_instances' in sample
        if draw_gt and 'gt_instances' in sample:
            annotations['Ground truth'] = ground_truth = get_ground_truth(sample)
            if not has_prediction:
                ground_truth.boxes = sample['gt_instances']['bboxes'].cpu().numpy()
                ground_truth.size = sample['img_shape'][1::-1]
        if draw_pred and has_prediction:
            annotations['Prediction'] = self._select_relations(sample, pred_score_thr)
        if not annotations:
            raise InputError(f'{name}: nothing to draw with {draw_gt=} and {draw_pred=}')
        graphs = {title: item.to_graph(vocabulary) for title, item in annotations.items()}
        for graph in graphs.values():
            for relation in graph.relations:
                relation.novel = relation.predicate in vocabulary.novel_predicates
        background = (
            Image.new('RGB', (1, 1), 'gainsboro') if image is None else Image.fromarray(image)
        )
        visualization = draw_columns(
            background, graphs, max(MAX_RELATIONS, self.max_pred_relations)
        )
        if out_file is None:
            self.add_image(name, np.array(visualization), step)
        else:
            with (guard or OutputGuard()).open(out_file, 'wb') as file:
                save_visualization(visualization, file)

    def _select_relations(self, sample: Sample, min_score: float) -> Annotation:
        prediction = get_constrained_prediction(sample) or get_prediction(sample)
        indices = rank_relations(prediction, predicates_per_pair=1)[: self.max_pred_relations]
        if prediction.scores is not None:
            indices = indices[prediction.scores[indices] >= min_score]
        prediction = replace(prediction, relations=prediction.relations[indices], scores=None)
        # Input boxes are all kept, so that an object has the same color in both columns.
        if not len(indices) or len(prediction.labels) == len(sample.get('ori_bboxes', ())):
            return prediction
        kept, pairs = np.unique(prediction.relations[:, :2], return_inverse=True)
        relations = np.column_stack([pairs, prediction.relations[:, 2]])
        boxes, labels = prediction.boxes[kept], prediction.labels[kept]
        return Annotation(prediction.image, prediction.size, boxes, labels, relations)
