"""The metrics against their definitions, written as naive loops."""

from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmrahp import InputError
from mmrahp.evaluation.scorer import Scorer
from mmrahp.evaluation.zero_shot import ZeroShotFilter
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary

VOCABULARY = Vocabulary('ab', 'pqrs', novel_objects='b', novel_predicates='rs')
SEEN = [(0, 0, 0), (0, 1, 2), (1, 0, 1)]


def make_annotation(boxes, labels, relations, scores=None):
    annotation = Annotation.from_arrays('a.jpg', (100, 100), boxes, labels, relations)
    annotation.scores = None if scores is None else np.array(scores, float)
    return annotation


def compute_report(images, **options):
    scorer = Scorer(VOCABULARY, **options)
    return scorer.report(
        [scorer.match(ground_truth, prediction) for ground_truth, prediction in images]
    )


def make_random_annotation(random, objects, relations, scored):
    """Coarse boxes and scores, so that IoUs of exactly 0.5 and ties are common."""
    corners = random.integers(0, 2, (objects, 2))
    boxes = np.hstack([corners, corners + random.integers(1, 4, (objects, 2))])
    triplets = random.integers([objects, objects, 3], size=(relations, 3))
    scores = random.integers(0, 30, relations) / 30 if scored else None
    return make_annotation(boxes, random.integers(2, size=objects), triplets, scores)


@st.composite
def annotation_pairs(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    counts = st.tuples(st.integers(0, 8), st.sampled_from([0, 3, 40, 250]))
    return [
        (
            make_random_annotation(random, 4, gt_count, False),
            make_random_annotation(random, 12, pred_count, True),
        )
        for gt_count, pred_count in [(5, 120), *draw(st.lists(counts, max_size=3))]
    ]


def list_triplets(annotation):
    """(labels, subject box, object box, pair) for each relation."""
    labels, boxes = annotation.labels.tolist(), annotation.boxes.tolist()
    return [
        ((labels[s], labels[o], p), boxes[s], boxes[o], (s, o))
        for s, o, p in annotation.relations.tolist()
    ]


def compute_pixel_iou(a, b):
    def pixels(box):
        x1, y1, x2, y2 = map(int, box)
        return {(x, y) for x in range(x1, x2 + 1) for y in range(y1, y2 + 1)}

    return len(pixels(a) & pixels(b)) / len(pixels(a) | pixels(b))


def compute_relation_overlap(a, b):
    return min(compute_pixel_iou(a[1], b[1]), compute_pixel_iou(a[2], b[2]))


def compute_phrase_overlap(a, b):
    def get_union_box(t):
        return [*map(min, t[1][:2], t[2][:2]), *map(max, t[1][2:], t[2][2:])]

    return compute_pixel_iou(get_union_box(a), get_union_box(b))


def rank_triplets(prediction, per_pair):
    kept, pairs = [], []
    for value, t in sorted(zip(prediction.scores, list_triplets(prediction)), key=lambda x: -x[0]):
        if pairs.count(t[3]) < per_pair:
            kept.append((value, t))
            pairs.append(t[3])
    return kept[:100]


def list_matches(ground_truth, top):
    return [
        (
            gt_triplet[0],
            any(
                t[0] == gt_triplet[0] and compute_relation_overlap(t, gt_triplet) >= 0.5
                for _, t in top
            ),
        )
        for gt_triplet in list_triplets(ground_truth)
    ]


def compute_recall(images, is_selected):
    hits = [[hit for labels, hit in relations if is_selected(labels)] for relations in images]
    return 100 * mean(mean(row) for row in hits if row) if any(hits) else None


@given(annotation_pairs())
def test_scorer_random_images_recalls_match_naive_loop(images):
    expected = {}
    for k in (20, 50, 100):
        hits, unconstrained = (
            [list_matches(t, rank_triplets(p, n)[:k]) for t, p in images] for n in (1, 1000)
        )
        expected[f'zR@{k}'] = compute_recall(hits, lambda labels: labels not in SEEN)
        expected[f'novel_objects/R@{k}'] = compute_recall(hits, lambda labels: labels[:2] == (1, 1))
        for group, ids in (('', (0, 1, 2, 3)), ('base/', (0, 1)), ('novel/', (2, 3))):
            r, ng = (
                compute_recall(h, lambda labels, ids=ids: labels[2] in ids)
                for h in (hits, unconstrained)
            )
            if r is None:
                continue
            recalls, ng_recalls = (
                [compute_recall(h, lambda labels, p=p: labels[2] == p) for p in ids]
                for h in (hits, unconstrained)
            )
            mr = mean(value or 0 for value in recalls)
            values = {
                'R': r,
                'ngR': ng,
                'mR': mr,
                'ngmR': mean(value or 0 for value in ng_recalls),
                'mR_occurring': mean(value for value in recalls if value is not None),
                'F': 2 * r * mr / (r + mr) if r else 0,
            }
            expected |= {f'{group}{name}@{k}': value for name, value in values.items()}
    metrics = compute_report(
        images, zero_shot=ZeroShotFilter(np.array(SEEN), are_seen=True)
    ).metrics
    assert metrics == pytest.approx({k: v for k, v in expected.items() if v is not None})


def compute_wmap(images, overlap):
    predicates = [t[0][2] for ground_truth, _ in images for t in list_triplets(ground_truth)]
    total = 0
    for predicate in set(predicates):
        detections = [
            (value, index, t)
            for index, (_, prediction) in enumerate(images)
            for value, t in rank_triplets(prediction, 2)
            if value > 1e-5 and t[0][2] == predicate
        ]
        assigned, curve = set(), [(0, 0)]
        for count, (_, index, t) in enumerate(sorted(detections, key=lambda d: -d[0]), 1):
            overlaps = [
                overlap(t, o) if o[0] == t[0] else 0 for o in list_triplets(images[index][0])
            ]
            if max(overlaps) > 0.5:
                assigned.add((index, overlaps.index(max(overlaps))))
            curve.append((len(assigned) / predicates.count(predicate), len(assigned) / count))
        area = sum(
            (curve[i][0] - curve[i - 1][0]) * max(precision for _, precision in curve[i:])
            for i in range(1, len(curve))
        )
        total += area * predicates.count(predicate) / len(predicates)
    return 100 * total


@given(annotation_pairs())
def test_scorer_random_images_open_images_score_matches_naive_loop(images):
    metrics = compute_report(images, open_images=True).metrics
    images = [pair for pair in images if len(pair[0].relations)]
    rankings = [[entry for entry in rank_triplets(p, 2) if entry[0] > 1e-5][:50] for _, p in images]
    hits = [
        hit
        for (ground_truth, _), top in zip(images, rankings)
        for _, hit in list_matches(ground_truth, top)
    ]
    assert metrics['pooled_R@50'] == pytest.approx(100 * mean(hits))
    assert metrics['wmAP_rel'] == pytest.approx(compute_wmap(images, compute_relation_overlap))
    assert metrics['wmAP_phr'] == pytest.approx(compute_wmap(images, compute_phrase_overlap))


BOXES = [[0, 0, 9, 9], [50, 50, 110, 90]]
GROUND_TRUTH = make_annotation(BOXES, [0, 1], [(0, 1, 0)])


def test_scorer_empty_prediction_scores_zero_and_empty_ground_truth_is_ignored():
    empty = make_annotation([], [], [])
    report = compute_report(
        [(GROUND_TRUTH, GROUND_TRUTH), (GROUND_TRUTH, empty), (empty, GROUND_TRUTH)]
    )
    assert (report.image_count, report.metrics['R@20'], report.metrics['mR@20']) == (2, 50, 12.5)
    with pytest.raises(InputError, match='contains no relation'):
        compute_report([(empty, GROUND_TRUTH)])


@pytest.mark.parametrize('scores', [[0.5, 0.5], None])
def test_scorer_tied_scores_keep_input_order(scores):
    for predicates, expected in (((0, 1), 100), ((1, 0), 0)):
        prediction = make_annotation(BOXES, [0, 1], [(0, 1, p) for p in predicates], scores)
        assert compute_report([(GROUND_TRUTH, prediction)]).metrics['R@20'] == expected


@pytest.mark.parametrize(
    ('boxes', 'labels', 'task', 'expected'),
    [
        ([BOXES[0], [50, 50, 100, 90]], [0, 1], 'PredCls', 100),
        (BOXES, [0, 0], 'SGCls', 0),
        ([[0, 0, 9, 19], BOXES[1]], [0, 1], 'SGDet', 100),
        ([[0, 0, 9, 19.1], BOXES[1]], [0, 1], 'SGDet', 0),
    ],
)
def test_scorer_without_task_infers_it_from_objects(boxes, labels, task, expected):
    report = compute_report([(GROUND_TRUTH, make_annotation(boxes, labels, [(0, 1, 0)]))])
    assert (report.task, report.metrics['R@50']) == (task, expected)


def test_scorer_explicit_predcls_substitutes_gt_boxes():
    resized = make_annotation(np.array(BOXES) * 3, [0, 1], [(0, 1, 0)])
    assert compute_report([(GROUND_TRUTH, resized)]).metrics['R@50'] == 0
    assert compute_report([(GROUND_TRUTH, resized)], task='predcls').metrics['R@50'] == 100
    with pytest.raises(InputError, match='requires the ground-truth objects, in their order'):
        compute_report(
            [(GROUND_TRUTH, make_annotation(BOXES[::-1], [1, 0], [(1, 0, 0)]))], task='predcls'
        )


def test_zero_shot_filter_id_list_follows_columns_and_validates_ids(tmp_path):
    path = tmp_path / 'unseen.json'
    path.write_text('{"columns": ["subject", "predicate", "object"], "triplets": [[1, 4, 2]]}')
    mask = ZeroShotFilter.from_file(path, VOCABULARY).get_mask(np.array([[0, 1, 3], [1, 0, 3]]))
    assert mask.tolist() == [True, False]
    with pytest.raises(InputError, match='out of range for 2 object classes and 3 predicates'):
        ZeroShotFilter.from_file(path, Vocabulary('ab', 'pqr'))
    with pytest.raises(InputError, match='in id order'):
        ZeroShotFilter.from_file(path, VOCABULARY, allow_ids=False)


def test_zero_shot_filter_reference_list_loads_all_triplets(shared_data):
    path = shared_data / 'formats/vg150/zeroshot_triplets.json'
    vocabulary = Vocabulary(list(map(str, range(150))), list(map(str, range(50))))
    zero_shot = ZeroShotFilter.from_file(path, vocabulary)
    assert len(zero_shot.triplets) == 5971
    assert zero_shot.get_mask(np.array([[0, 0, 32], [0, 32, 0]])).tolist() == [True, False]
