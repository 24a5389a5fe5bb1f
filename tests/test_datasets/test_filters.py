import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from mmengine.config import Config

from mmrahp.datasets.filters import select_overlapping_relations
from mmrahp.datasets.table import AnnotationTable
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary
from tests.test_hosts.tiny import CONFIGS

XYWH_BOXES = st.tuples(*[st.integers(0, 8)] * 2, *[st.integers(1, 4)] * 2)


@given(XYWH_BOXES, XYWH_BOXES, st.sampled_from([333, 500, 1024, 1280]))
@example((0, 0, 4, 4), (4, 0, 4, 4), 500)
@example((0, 0, 4, 4), (5, 0, 4, 4), 500)
def test_select_overlapping_relations_at_any_scale_keeps_boxes_sharing_a_pixel(
    first, second, long_side
):
    stored_boxes = [(x, y, x + width, y + height) for x, y, width, height in (first, second)]
    subject_pixels, object_pixels = (
        {(x, y) for x in range(x1, x2 + 1) for y in range(y1, y2 + 1)}
        for x1, y1, x2, y2 in stored_boxes
    )
    boxes = np.array(stored_boxes) * (long_side / 1024)
    annotation = Annotation.from_arrays('0.jpg', (long_side, long_side), boxes, [0, 0], [[0, 1, 0]])
    table = AnnotationTable.from_annotations(Vocabulary(['cup'], ['on']), '', [('', annotation)])
    assert len(select_overlapping_relations(table).relations) == bool(
        subject_pixels & object_pixels
    )


def test_ovsgtr_configs_filter_by_overlap_in_training_only():
    paths = list(CONFIGS.rglob('ovsgtr_vg*.py'))
    assert len(paths) >= 4
    for cfg in map(Config.fromfile, paths):
        assert cfg.train_dataloader.dataset.overlapping_only
        assert 'overlapping_only' not in cfg.test_dataloader.dataset
