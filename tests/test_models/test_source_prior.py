import math

import pytest
import torch

from mmrahp.models.classifiers.source_prior import MIN_SALIENCE_FREQUENCY, SourcePrior
from mmrahp.structures.vocabulary import Vocabulary


@pytest.fixture
def prior():
    sources = dict(
        stated=dict(bce_weight=1, prior_weight=1, min_odds=0.1, odds_scale=2),
        complete=dict(bce_weight=1, prior_weight=3),
        captions=dict(prior_weight=1e-6),
    )
    prior = SourcePrior(Vocabulary(['cat'], ['on', 'riding', 'petting']), sources).eval()
    odds = [[0.4, 0.025, math.nan], [math.nan, 4, math.nan], [9, 9, 0.5]]
    prior.counted.copy_(torch.tensor(odds).log())
    return prior


def test_compile_predicates_averages_sources_that_label_each(prior):
    odds = prior.compile_predicates(['petting', 'Rides', 'on', 'juggling']).exp()
    assert odds[:3].tolist() == pytest.approx([0.5, 0.25**0.25 * 4**0.75, 1], rel=1e-4)
    assert odds[3].isnan()


def test_find_text_only_predicates_includes_novel_ones(prior):
    actual = prior.find_text_only_predicates(['on', 'petting', 'juggling', 'rides'])
    assert actual.tolist() == [False, True, True, False]


def test_compute_salience_rises_with_rarity(prior):
    on, riding, novel = map(prior.compute_salience, ['on', 'rides', 'juggling'])
    frequency = (0.025 / 1.025) / (0.025 / 1.025 + 0.4 / 1.4)
    assert on < riding == pytest.approx(math.sqrt(-math.log(frequency)))
    assert novel == pytest.approx(math.sqrt(-math.log(MIN_SALIENCE_FREQUENCY)))


def test_estimate_log_frequency_ratios_follows_nearest_labeled_predicate(prior):
    ratios = prior.estimate_log_frequency_ratios(torch.tensor([[0.9, 0, 1], [0, 0.9, 1]]))
    assert ratios.exp().tolist() == pytest.approx([2, 0.5], rel=1e-4)
