import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from mmrahp.models.task_modules.ranking import list_all_pairs
from mmrahp.models.task_modules.relation_nms import apply_relation_nms


def test_relation_nms_gives_a_duplicate_pair_its_second_predicate():
    boxes = torch.tensor([[0, 0, 9, 9], [0, 0, 9, 5], [0, 0, 9, 4], [50, 50, 60, 60.0]])
    pairs = torch.tensor([[0, 3], [1, 3], [2, 3]])
    probabilities = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3]])
    # With inclusive pixels, box 0 has an IoU of exactly 0.6 with box 1, and 0.5 with box 2.
    actual = apply_relation_nms(pairs, probabilities, boxes, torch.tensor([0, 0, 0, 1]), 0.6)
    assert actual.equal(torch.tensor([[0.9, 0], [0, 0.2], [0.7, 0]]))
    actual = apply_relation_nms(pairs, probabilities, boxes, torch.tensor([0, 2, 0, 1]), 0.6)
    assert actual.equal(torch.tensor([[0.9, 0], [0.8, 0], [0.7, 0]]))


@given(st.integers(0, 6), st.integers(0, 10_000))
def test_relation_nms_equals_a_scan_of_the_sorted_entries(object_count, seed):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.randint(4, (object_count, 2), generator=generator).float()
    boxes = torch.cat([corners, corners + 10], dim=1)
    labels = torch.randint(2, (object_count,), generator=generator)
    pairs = list_all_pairs(object_count)
    probabilities = torch.rand(len(pairs), 40, generator=generator) + 0.01
    inclusive = (boxes + torch.tensor([0, 0, 1, 1])).double()
    is_duplicate = ((box_iou(inclusive, inclusive) >= 0.6) & (labels[:, None] == labels)).tolist()

    expected, pair_list = {}, pairs.tolist()
    for entry in probabilities.flatten().argsort(descending=True, stable=True).tolist():
        pair_index, predicate = divmod(entry, 40)
        subject, target = pair_list[pair_index]
        if pair_index not in expected and not any(
            is_duplicate[subject][pair_list[other][0]] and is_duplicate[target][pair_list[other][1]]
            for other, other_predicate in expected.items()
            if other_predicate == predicate
        ):
            expected[pair_index] = predicate

    actual = apply_relation_nms(pairs, probabilities, boxes, labels, 0.6)
    assert dict(actual.nonzero().tolist()) == expected
