from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from mmrahp.models.classifiers import scoring
from mmrahp.models.classifiers.scoring import HierarchicalScorer
from mmrahp.prompts.encoding import EncodedBank

WIDTH = 16


def draw_unit_vectors(generator, *shape):
    return F.normalize(torch.randn(*shape, WIDTH, generator=generator), dim=-1)


def build_ragged_bank(generator, predicates, super_pairs, max_length, shared=False):
    """Lists of every length from none to ``max_length``."""
    shape = (predicates, 1 if shared else super_pairs, max(max_length, 1))
    index = torch.arange(torch.Size(shape).numel()).view(shape)
    lengths = torch.randint(max_length + 1, (*shape[:2], 1), generator=generator)
    regions = draw_unit_vectors(generator, index.numel() if max_length else 0)
    index = index.masked_fill(torch.arange(shape[2]) >= lengths, -1)
    return EncodedBank(draw_unit_vectors(generator, predicates, super_pairs), regions, index, [])


def compute_reference_scores(relation, selector, bank, k, alpha, super_pairs=None):
    """Eq. 3 to 7, one pair, predicate and super pair at a time."""
    predicates, count = bank.entity.shape[:2]
    scores = relation.new_zeros(len(relation), predicates)
    for n in range(len(relation)):
        for p in range(predicates):
            mixed = []
            for j in range(count) if super_pairs is None else [int(super_pairs[n])]:
                rows = bank.region_index[p].expand(count, -1)[j].tolist()
                prompts = [bank.regions[row].float() for row in rows if row >= 0]
                selected = sorted(prompts, key=lambda prompt: -(selector[n] @ prompt).item())[
                    :k
                ]  # Eq. 3
                entity = relation[n] @ bank.entity[p, j]  # Eq. 4
                cosines = [relation[n] @ prompt for prompt in selected]
                region = sum(cosines) / len(cosines) if cosines else entity  # Eq. 5
                mixed.append((1 - alpha) * entity + alpha * region)  # Eq. 6
            scores[n, p] = torch.stack(mixed).max()  # Eq. 7
    return scores


@given(
    seed=st.integers(0, 1000),
    pairs=st.integers(0, 5),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 5), st.booleans()),
    k=st.sampled_from([1, 3, None]),
    alpha=st.sampled_from([0.0, 0.25, 1.0]),
    own_selector=st.booleans(),
    fixed=st.booleans(),
    tiny_chunks=st.booleans(),
)
def test_scorer_values_and_gradients_equal_reference(
    seed, pairs, sizes, k, alpha, own_selector, fixed, tiny_chunks
):
    generator = torch.Generator().manual_seed(seed)
    bank, relation = build_ragged_bank(generator, *sizes), draw_unit_vectors(generator, pairs)
    inputs = [tensor.requires_grad_() for tensor in (relation, bank.entity, bank.regions)]
    selector = draw_unit_vectors(generator, pairs) if own_selector else relation
    super_pairs = torch.randint(sizes[1], (pairs,), generator=generator) if fixed else None
    expected = compute_reference_scores(relation, selector, bank, k, alpha, super_pairs)
    with pytest.MonkeyPatch.context() as patch:
        if tiny_chunks:
            patch.setattr(scoring, 'CHUNK_ELEMENTS', 1)
            patch.setattr(scoring, 'PAIRS_PER_CHUNK', 2)
        scores = HierarchicalScorer(k, alpha)(relation, selector, bank, super_pairs)
        with torch.no_grad():
            inferred = HierarchicalScorer(k, alpha)(relation, selector, bank, super_pairs)
    torch.testing.assert_close(scores, expected)
    torch.testing.assert_close(inferred, expected)
    assert scores.requires_grad
    if pairs:
        weights = torch.randn(scores.shape, generator=generator)
        actual_gradients, expected_gradients = (
            torch.autograd.grad(result, inputs, weights, materialize_grads=True)
            for result in (scores, expected)
        )
        torch.testing.assert_close(actual_gradients, expected_gradients)


def test_scorer_without_region_prompts_at_given_super_pairs_gives_entity_scores():
    generator = torch.Generator().manual_seed(0)
    bank, relation = build_ragged_bank(generator, 2, 3, 4), draw_unit_vectors(generator, 1)
    actual = HierarchicalScorer(alpha=0)(relation, relation, bank, torch.tensor([2]))
    torch.testing.assert_close(actual, relation @ bank.entity[:, 2].T)


def test_scorer_with_float16_descriptions_equals_reference():
    generator = torch.Generator().manual_seed(0)
    bank = build_ragged_bank(generator, 3, 4, 6)
    bank.regions = bank.regions.half()
    relation, selector = draw_unit_vectors(generator, 2, 40)
    expected = compute_reference_scores(relation, selector, bank, 3, 0.25)
    torch.testing.assert_close(HierarchicalScorer()(relation, selector, bank), expected)


@pytest.mark.parametrize('shared', [False, True])
def test_scorer_on_accelerator_with_given_super_pairs_equals_reference(shared):
    class AcceleratorTensor(torch.Tensor):
        is_cpu = False

    generator = torch.Generator().manual_seed(0)
    bank = build_ragged_bank(generator, 3, 4, 5, shared)
    relation, selector = draw_unit_vectors(generator, 2, 9)
    super_pairs = torch.randint(4, (9,), generator=generator)
    scores = HierarchicalScorer()(
        relation.as_subclass(AcceleratorTensor), selector, bank, super_pairs
    )
    expected = compute_reference_scores(relation, selector, bank, 3, 0.25, super_pairs)
    torch.testing.assert_close(scores.as_subclass(torch.Tensor), expected)


@pytest.mark.parametrize(('exact', 'fixed'), [(True, False), (False, False), (True, True)])
def test_scorer_never_synchronizes_with_device(exact, fixed):
    """Meta tensors hold no values, so whatever would synchronize with a GPU raises."""
    bank = build_ragged_bank(torch.Generator().manual_seed(0), 3, 100, 5)
    tensors = (tensor.to('meta') for tensor in (bank.entity, bank.regions, bank.region_index))
    relation = torch.empty(7, WIDTH, device='meta', requires_grad=True)
    super_pairs = torch.empty(7, dtype=torch.long, device='meta') if fixed else None
    scorer = HierarchicalScorer(exact=exact)
    scores = scorer(relation, relation.detach(), EncodedBank(*tensors, []), super_pairs)
    assert scores.shape == (7, 3)


@pytest.fixture
def large_inputs():
    """Like CLIP's, a triplet's descriptions lie near its entity-aware prompt."""
    generator = torch.Generator().manual_seed(1)
    bank = build_ragged_bank(generator, 20, 100, 7)
    regions = bank.entity.repeat_interleave(7, dim=1).flatten(0, 1) + 0.7 * bank.regions
    return *draw_unit_vectors(generator, 2, 300), replace(
        bank, regions=F.normalize(regions, dim=-1).half()
    )


def test_shortlist_keeps_top_predicate_and_never_overestimates(large_inputs):
    exact, fast = (
        HierarchicalScorer()(*large_inputs),
        HierarchicalScorer(exact=False)(*large_inputs),
    )
    assert torch.equal(fast.argmax(dim=1), exact.argmax(dim=1))
    assert (fast <= exact + 1e-6).all()
    assert 0.8 < torch.isclose(fast, exact, atol=1e-6).float().mean() < 1


def test_shortlist_scores_are_exact_for_selected_super_pairs(large_inputs):
    relation, selector, bank = large_inputs
    matches = HierarchicalScorer(exact=False).search(relation[:4], selector[:4], bank)
    for p, super_pairs in enumerate(matches.super_pairs.T):
        expected = compute_reference_scores(relation[:4], selector[:4], bank, 3, 0.25, super_pairs)
        torch.testing.assert_close(matches.scores[:, p], expected[:, p])
    rescored = HierarchicalScorer(exact=False)(relation[:4].requires_grad_(), selector[:4], bank)
    torch.testing.assert_close(rescored, matches.scores)


def test_shortlist_without_dynamic_selection_is_exact(large_inputs):
    exact, fast = (HierarchicalScorer(None, exact=exact)(*large_inputs) for exact in (True, False))
    torch.testing.assert_close(fast, exact)


def test_shortlist_handles_no_pairs_and_replaced_bank(large_inputs):
    relation, selector, bank = large_inputs
    fast = HierarchicalScorer(exact=False)
    assert fast(relation[:0], selector[:0], bank).shape == (0, 20)
    single_predicate_bank = replace(
        bank, entity=bank.entity[[5]], region_index=bank.region_index[[5]]
    )
    exact = HierarchicalScorer()(relation, selector, bank)
    torch.testing.assert_close(fast(relation, selector, single_predicate_bank), exact[:, [5]])
