import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmrahp.datasets.table import AnnotationTable
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary


def summarize_annotations(annotations):
    """Each box has a unique label, so the labels identify a relation's boxes."""
    return [(p.image, p.boxes[:, 0].tolist(), p.get_label_triplets().tolist()) for p in annotations]


@given(st.lists(st.integers(0, 4), max_size=6), st.integers(0, 1000))
def test_table_selection_with_random_masks_matches_per_image_loop(box_counts, seed):
    rng, annotations = np.random.default_rng(seed), []
    for index, count in enumerate(box_counts):
        labels = 10 * index + np.arange(count)
        relations = rng.integers(max(count, 1), size=(count * rng.integers(3), 3))
        annotations.append(
            Annotation.from_arrays(f'{index}', (9, 9), [[i] * 4 for i in labels], labels, relations)
        )
    table = AnnotationTable.from_annotations(Vocabulary([], []), '', [('', p) for p in annotations])
    assert summarize_annotations(table) == summarize_annotations(annotations)

    boxes, rows = rng.random(len(table.labels)) < 0.7, rng.random(len(table)) < 0.7
    kept = set(table.labels[boxes].tolist())
    expected = [
        (image, [x for x in xs if x in kept], [t for t in triplets if kept >= set(t[:2])])
        for (image, xs, triplets), is_selected in zip(summarize_annotations(annotations), rows)
        if is_selected
    ]
    assert summarize_annotations(table.select_boxes(boxes).select_images(rows)) == expected
    assert summarize_annotations(table) == summarize_annotations(annotations)
