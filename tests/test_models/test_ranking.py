import torch
from hypothesis import given
from hypothesis import strategies as st

from mmrahp.models.task_modules.ranking import get_pair_indices, list_all_pairs, rank_triplets


@given(st.integers(0, 6))
def test_get_pair_indices_inverts_list_all_pairs(count):
    pairs = list_all_pairs(count)
    assert pairs.tolist() == [[i, j] for i in range(count) for j in range(count) if i != j]
    assert get_pair_indices(pairs, count).tolist() == list(range(len(pairs)))


def apply_graph_constraint(triplets):
    return [t for i, t in enumerate(triplets) if all(t[:2] != u[:2] for u in triplets[:i])]


@given(st.integers(0, 5), st.integers(1, 4), st.integers(1, 12), st.integers(0, 1000))
def test_rank_triplets_is_exact_with_and_without_graph_constraint(count, predicates, top, seed):
    generator = torch.Generator().manual_seed(seed)
    pairs = list_all_pairs(count).repeat(2, 1)
    probabilities = torch.rand(len(pairs), predicates, generator=generator, dtype=torch.float64)
    scores = torch.rand(count, generator=generator, dtype=torch.float64)
    max_scores = {}
    for (i, j), row in zip(pairs.tolist(), probabilities.tolist()):
        for p, value in enumerate(row):
            max_scores[i, j, p] = max(
                max_scores.get((i, j, p), 0), value * float(scores[i] * scores[j])
            )
    expected = sorted(max_scores, key=max_scores.get, reverse=True)

    ranked = rank_triplets(pairs, probabilities, scores, top)
    actual = [(*pair, p) for pair, p in zip(ranked.pairs.tolist(), ranked.labels.tolist())]
    assert actual[:top] == expected[:top]
    assert apply_graph_constraint(actual) == apply_graph_constraint(expected)[:top]
    assert ranked.scores.tolist() == [max_scores[triplet] for triplet in actual]
