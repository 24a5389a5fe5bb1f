import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrahp.evaluation.detection import DetectionMetric

BOX, FAR_BOX = [0, 0, 9, 9], [50, 50, 59, 59]


def compute_metrics(*images):
    """Each image is its ground truth [(box, label)] and its detections [(box, label, score)]."""
    metric = DetectionMetric()
    for ground_truth, detections in images:
        keys = enumerate(('bboxes', 'labels', 'scores'))
        sample = dict(
            ori_bboxes=np.array([box for box, _ in ground_truth]),
            gt_instances=dict(labels=torch.tensor([label for _, label in ground_truth])),
            pred_instances={key: torch.tensor([row[i] for row in detections]) for i, key in keys},
        )
        metric.process(None, [sample])
    return metric.compute_metrics(metric.results)


def test_detection_metric_half_overlap_uses_inclusive_sides():
    # The IoU is 0.5 inclusively, and 4/9 otherwise.
    metrics = compute_metrics(([(BOX, 0)], [([0, 0, 4, 9], 0, 0.9)]))
    assert metrics == pytest.approx({'mAP': 10, 'mAP@50': 100, 'mAP@75': 0})


def test_detection_metric_absent_class_is_excluded_from_mean():
    # Class 0 has a false positive in another image first (50), 1 is missed (0), 2 is absent.
    first = [(BOX, 0)], [(BOX, 0, 0.5), (BOX, 2, 0.9)]
    second = [(FAR_BOX, 1)], [(BOX, 0, 0.8)]
    assert compute_metrics(first, second)['mAP@50'] == pytest.approx(25)


def test_detection_metric_no_detections_scores_zero():
    assert compute_metrics(([(BOX, 0)], [])) == {'mAP': 0, 'mAP@50': 0, 'mAP@75': 0}


@settings(max_examples=20)
@given(st.lists(st.booleans(), min_size=1, max_size=7))
def test_detection_metric_random_hits_match_ap_definition(hits):
    images = [
        ([(BOX, 0)], [(BOX if hit else FAR_BOX, 0, 1 - rank / 10)]) for rank, hit in enumerate(hits)
    ]
    counts = np.cumsum(hits)
    recall, precision = counts / len(hits), counts / np.arange(1, len(hits) + 1)
    expected = np.mean([precision[recall >= r].max(initial=0) for r in np.linspace(0, 1, 101)])
    assert compute_metrics(*images)['mAP'] == pytest.approx(100 * expected)
