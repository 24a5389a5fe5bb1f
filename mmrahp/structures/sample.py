"""The sample that datasets, models and metrics pass to each other."""

from mmengine.structures import BaseDataElement, InstanceData


class SceneGraphSample(BaseDataElement):
    """One image's ground truth and prediction, as tensors.

    Boxes are (x1, y1, x2, y2), labels index the whole vocabulary, and a pair holds the
    instance indices of a subject and an object.

    Attributes:
        gt_instances: ``bboxes`` [n, 4] in the frame of the model's input, ``labels`` [n].
        gt_relations: ``pairs`` [m, 2], ``labels`` [m].
        gt_negative_relations: The triplets that are known to be false, in the same form.
        gt_negative_relations: Triplets that are known to be false, in the same form.
        pred_instances: ``bboxes`` [n, 4] in pixels of the original image, ``labels`` and
            ``scores`` [n].
        pred_relations: ``pairs`` [m, 2]; ``labels``, ``scores`` and ``predicate_scores`` [m].
            Sorted by descending score; a pair may occur with several predicates.

    The meta information follows MMDetection (``img_id``, ``img_path``, ``ori_shape``,
    ``img_shape``, ``scale_factor``, ``flip``) and adds ``ori_bboxes``, the boxes as annotated.
    """

    gt_instances: InstanceData
    gt_relations: InstanceData
    gt_negative_relations: InstanceData
    pred_instances: InstanceData
    pred_relations: InstanceData
