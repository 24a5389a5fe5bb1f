"""The hosts' samplers, matchers and geometry functions, on cases with known results."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from torchvision.transforms.functional import pil_to_tensor

from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.region_cache import encode_cached_regions
from mmrahp.models.classifiers import PairBatch
from mmrahp.models.classifiers.recode import (
    RECODEClassifier,
    _load_builtin_cues,
    draw_layout,
    quantize_layouts,
)
from mmrahp.models.relation_heads.pe_net import assign_labels_greedily, rasterize_boxes
from mmrahp.models.relation_heads.sgtr import RelationQueries
from mmrahp.models.relation_heads.vs3 import compute_pair_geometry
from mmrahp.models.task_modules import sgtr_matching as matching
from mmrahp.models.task_modules.sampling import PairSampler
from mmrahp.prompts.templates import stem_predicate
from mmrahp.structures.vocabulary import Vocabulary


def build_relations(triplets):
    rows = torch.tensor(triplets, dtype=torch.long).reshape(-1, 3)
    return InstanceData(pairs=rows[:, :2], labels=rows[:, 2])


@given(
    st.lists(st.tuples(*[st.integers(0, 4)] * 3).filter(lambda t: t[0] != t[1]), max_size=12),
    st.integers(1, 25),
    st.integers(0, 3),
)
def test_pair_sampler_returns_distinct_correct_pairs_within_limits(triplets, total, ratio):
    sampler = PairSampler(total=total, max_related=3, unrelated_ratio=ratio)
    pairs, predicates = sampler.sample_gt_pairs(build_relations(triplets), 5)
    sampled = {(s, o): p for (s, o), p in zip(pairs.tolist(), predicates.tolist())}
    related = {triplet[:2] for triplet in triplets}
    related_count = min(len(related), 3)
    unrelated_count = min(
        max(total - related_count, 0), ratio * related_count + 1, 20 - len(related)
    )
    assert len(sampled) == len(pairs) == related_count + unrelated_count
    assert (predicates >= 0).sum() == related_count
    for (s, o), p in sampled.items():
        assert (s, o, p) in triplets if p >= 0 else s != o and (s, o) not in related


def test_pair_sampler_with_two_predicates_samples_both():
    torch.manual_seed(0)
    relations = build_relations([(0, 1, 4), (0, 1, 7)])
    assert {int(PairSampler().sample_gt_pairs(relations, 2)[1][0]) for _ in range(20)} == {4, 7}


def test_pair_sampler_with_match_scores_samples_matching_detections():
    scores = torch.tensor([[0.9, 0.6, 0.7, 0, 0, 0], [0, 0, 0, 0.8, 0.6, 0]])
    pairs, predicates = PairSampler()(build_relations([(0, 1, 2)]), scores, scores.sum(dim=0) > 0)
    # Four of the six matching pairs are drawn; the other two are not negatives either.
    assert predicates.tolist() == [2] * 4 + [-1] * 14
    assert ((pairs[:, 0] < 3) & (pairs[:, 1] >= 3)).equal(predicates >= 0)
    assert 5 not in pairs


def test_assign_labels_greedily_gives_overlapping_boxes_different_labels():
    boxes = torch.tensor([[0, 0, 9, 9], [0, 0, 9, 8], [20, 0, 29, 9.0]])[:, None].expand(3, 2, 4)
    scores = torch.tensor([[0.6, 0.3], [0.9, 0.1], [0.5, 0.4]])
    assert assign_labels_greedily(scores, boxes).tolist() == [1, 0, 0]


def test_rasterize_boxes_marks_intersected_cells():
    rows, columns = rasterize_boxes(torch.tensor([0.0, 0.5, 0.1, 1.0])).nonzero().T
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (13, 26, 0, 3)


def test_compute_pair_geometry_matches_known_values():
    values = compute_pair_geometry(torch.tensor([[[0, 0, 0.4, 0.4], [0.2, 0.2, 1, 0.6]]]))[0, 8:]
    angle = math.atan2(-0.2, -0.4) / math.pi
    assert values.tolist() == pytest.approx([-0.4, -0.2, 0.2**0.5, angle, 0.04, 0.6, 0.16, 0.32])


def test_sgtr_matching_assigns_each_query_to_its_predicted_triplet():
    boxes = torch.tensor([[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], [0, 0.6, 0.3, 1]])
    entities = InstanceData(
        boxes=boxes, labels=torch.arange(3), scores=torch.ones(3), probabilities=torch.eye(3)
    )
    endpoints = torch.tensor([[2, 0], [0, 1], [1, 0]])
    query_boxes = matching.xyxy_to_cxcywh(boxes)[endpoints]
    queries = RelationQueries(
        None, query_boxes[..., :2], 50 * torch.eye(4)[endpoints], query_boxes, None
    )
    matrix = matching.compute_correspondence(queries, entities, (100, 100))
    values, pairs = matching.assemble_pairs(matrix, 1)
    assert pairs[:, 0].equal(endpoints) and torch.allclose(values, torch.ones(3, 1, 2))

    single_query_matrix = torch.tensor([[[0.1, 0.9, 0.5], [0.6, 0.7, 0.2]]])
    assert matching.assemble_pairs(single_query_matrix, 2)[1].tolist() == [[[1, 1], [2, 0]]]
    assert matching.assemble_pairs(single_query_matrix, 2, True)[1].tolist() == [
        [[1, 1], [1, 0], [2, 1], [2, 0]]
    ]

    gt_endpoints = endpoints[[2, 1]]
    gt = InstanceData(boxes=boxes[gt_endpoints], labels=gt_endpoints, entity_indices=gt_endpoints)
    criterion = matching.TripletCriterion(candidates=1)
    query_indices, gt_indices = criterion.match(queries, torch.zeros(3, 2), matrix, entities, gt)
    assert (query_indices.tolist(), gt_indices.tolist()) == ([[1, 2]], [[1, 0]])
    losses = criterion.compute_losses(queries, query_indices, gt_indices, gt, entities)
    assert losses['loss_centres'] + losses['loss_role_box'] == pytest.approx(0, abs=1e-4)


def test_suppress_triplets_drops_duplicates():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 9.5], [20, 0, 30, 10], [0, 0, 10, 10]])
    objects = InstanceData(bboxes=boxes, labels=torch.tensor([0, 0, 1, 2]))
    relations = build_relations([(0, 2, 5), (1, 2, 5), (1, 2, 6), (3, 2, 5), (2, 0, 5)])
    assert matching.suppress_triplets(relations, objects).pairs.equal(relations.pairs[[0, 2, 3, 4]])


def test_recode_draws_a_small_subject_above_a_wide_object():
    [layout] = quantize_layouts(torch.tensor([[[45, 0, 55, 10], [0, 80, 100, 100.0]]])).tolist()
    assert layout == [0, 1, 1, 2, 0, -1, 2]
    drawing = draw_layout(tuple(layout))
    assert drawing.getpixel((112, 56)) == (255, 127, 127)
    assert drawing.getpixel((60, 168)) == (127, 255, 127)


def test_recode_equals_a_loop_over_its_formula(monkeypatch):
    monkeypatch.setenv('MMRAHP_PRECISION', 'float32')
    names = Vocabulary(['person', 'horse'], ['riding', 'juggling'])
    recode, clip = RECODEClassifier(0, names).eval(), build_encoder()
    fallback = dict.fromkeys(('subject', 'object', 'spatial'), ['juggling'])
    all_cues = [_load_builtin_cues()[stem_predicate('riding')], dict(fallback, weights=[1, 1, 1])]
    assert all_cues[0]['weights'] == [4, 4, 2]
    image = torch.randint(256, (3, 40, 40), dtype=torch.uint8)
    boxes = torch.tensor([[[5, 0, 20, 20], [0, 15, 40, 40.0]]])
    logits = recode(PairBatch(torch.zeros(1, 0), torch.tensor([[0, 1]]), boxes, [image])).logits

    rider, horse = clip.encode_regions(image, boxes[0])
    drawing = pil_to_tensor(draw_layout(tuple(quantize_layouts(boxes)[0].tolist())))
    [layout] = clip.encode_regions(drawing, torch.tensor([[0, 0, 224, 224]]))

    def compute_score(feature, prefix, texts):
        return 100 * float((clip.encode_text([prefix + text for text in texts]) @ feature).mean())

    for logit, name, cues in zip(logits[0], names.predicates, all_cues):
        a, b, c = (weight / sum(cues['weights']) for weight in cues['weights'])
        cue_score = a * compute_score(rider, 'person ', cues['subject'])
        cue_score += b * compute_score(horse, 'horse ', cues['object'])
        cue_score += 0.6 * c * compute_score(layout, '', cues['spatial'])
        assert logit == pytest.approx(
            compute_score(rider + horse, '', [name]) + 2 * cue_score, abs=1e-2
        )


def test_recode_filter_zeroes_the_logits_of_implausible_roles():
    vocabulary = Vocabulary(['man', 'car', 'street'], ['parked on', 'riding', 'juggling'])
    labels = torch.tensor([[1, 2], [0, 1], [2, 0]])
    boxes = torch.tensor([[[5, 0, 20, 20], [0, 15, 40, 40.0]]]).repeat(3, 1, 1)
    image = torch.full((3, 40, 40), 90, dtype=torch.uint8)
    pairs = PairBatch(torch.zeros(3, 0), labels, boxes, [image])
    filtered, unfiltered = (
        RECODEClassifier(0, vocabulary, enabled).eval()(pairs).logits[:, :3]
        for enabled in (True, False)
    )
    is_plausible = torch.tensor([[1, 0, 1], [0, 1, 1], [0, 0, 1]])
    assert unfiltered.min() > 10
    torch.testing.assert_close(filtered, unfiltered * is_plausible)


def test_pair_sampler_with_fixed_unrelated_repeats_both_directions():
    sampler = PairSampler(total=9, fixed_unrelated=True)
    relations = build_relations([(0, 1, 0), (1, 0, 1), (0, 1, 2)])
    draws = []
    for seed in range(3):
        torch.manual_seed(seed)
        pairs, predicates = sampler.sample_gt_pairs(relations, 8)
        draws.append(pairs[predicates < 0].tolist())
    assert draws[0] == draws[1] == draws[2]
    assert [pair[::-1] for pair in draws[0][0:6:2]] == draws[0][1:6:2]


def test_encode_cached_regions_encodes_each_box_once(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))
    clip, image = build_encoder(), torch.randint(256, (3, 40, 40), dtype=torch.uint8)
    boxes = torch.tensor([[0, 0, 20, 20], [10, 5, 40, 40.0]])
    expected, encode, counts = clip.encode_regions(image, boxes), clip.encode_pixels, []
    monkeypatch.setattr(clip, 'encode_pixels', lambda x, p: counts.append(len(x)) or encode(x, p))
    encode_cached_regions(clip, image, boxes[1:])
    for _ in range(2):
        actual = encode_cached_regions(clip, image, boxes)
        assert (actual * expected).sum(dim=1).min() > 0.999
    encode_cached_regions(clip, 255 - image, boxes)
    assert counts == [1, 1, 2]
