from hypothesis import given
from hypothesis import strategies as st

from mmrahp import Relation, SceneObject
from mmrahp.apis import postprocessing
from mmrahp.encoders.base import build_encoder
from mmrahp.structures.graph import reindex_graph


def objects(*labels):
    return [SceneObject(label, (0, 0, 1, 1)) for label in labels]


def test_deduplicate_objects_drops_only_duplicates_within_super_entity():
    actual = [
        SceneObject('person', (0, 0, 100, 200), 0.9),
        SceneObject('person', (0, 0, 100, 120), 0.8),
        SceneObject('coat', (0, 20, 100, 190), 0.7),
        SceneObject('jacket', (0, 25, 100, 190), 0.6),
        SceneObject('person', (30, 120, 70, 200), 0.5),
    ]
    names = ('person', 'coat', 'jacket')
    assert postprocessing.deduplicate_objects(actual, names, build_encoder()) == {0, 2, 4}


def test_deduplicate_relations_drops_reversed_and_repeated():
    ranked = [
        Relation(0, 'wear', 2),
        Relation(2, 'on', 0),
        Relation(0, 'has', 2),
        Relation(1, 'wear', 2),
        Relation(1, 'wear', 3),
    ]
    kept = postprocessing.deduplicate_relations(ranked, objects('person', 'person', 'hat', 'hat'))
    assert kept == [ranked[0], ranked[4]]


def test_deduplicate_relations_limits_similar_relations():
    ranked = [Relation(0, 'above', index) for index in range(1, 7)]
    kept = postprocessing.deduplicate_relations(ranked, objects('sky', *'abcdef'))
    assert kept == ranked[: postprocessing.MAX_SIMILAR_RELATIONS]


def test_reindex_graph_drops_isolated_objects():
    kept, relations = reindex_graph(objects(*'abcd'), [Relation(3, 'on', 1)], {2})
    assert [item.label for item in kept] == ['b', 'c', 'd'] and relations == [Relation(2, 'on', 0)]


def test_filter_by_score_keeps_minimum_count():
    ranked = [Relation(0, 'on', index, 1 / index) for index in range(1, 10)]
    assert postprocessing.filter_by_score(ranked, 0.9, 5) == ranked[:5]
    assert postprocessing.filter_by_score(ranked, 0.14, 5) == ranked[:7]


def test_apply_graph_constraint_counts_each_ordered_pair():
    ranked = [Relation(0, name, 1) for name in 'abc'] + [Relation(1, 'a', 0)]
    assert postprocessing.apply_graph_constraint(ranked, 2) == [*ranked[:2], ranked[3]]


def test_default_graph_prefers_salient_predicate_and_stays_sorted():
    ranked = [Relation(0, 'on', 1, 0.9), Relation(1, 'on', 2, 0.8), Relation(0, 'riding', 1, 0.6)]
    ranked.append(Relation(1, 'riding', 2, 0.3))
    selection = postprocessing.Selection(get_salience={'on': 1, 'riding': 2}.get)
    assert selection.select_relations(ranked, objects(*'abc')) == [ranked[1], ranked[2]]


def test_isolated_object_threshold_follows_applied_threshold():
    detections = [SceneObject('a', (0, 0, 1, 1), score) for score in (0.9, 0.55, 0.3, 0.2)]

    def select(threshold, min_score, *scores):
        selection = postprocessing.Selection(None, threshold, min_score, model_threshold=0.2)
        relations = [Relation(0, 'on', 1, score) for score in scores]
        return selection.select_isolated_objects(detections, relations)

    assert select(0.2, 0.05, 0.4) == {0, 1}
    assert select(0.2, 0.05) == select(0.2, 0.05, 0.05) == {0, 1, 2}
    assert select(0.6, 0.6) == {0}


_SCORES = st.floats(0, 1)
_INDICES = st.integers(0, 5)


@given(
    st.lists(st.builds(Relation, _INDICES, st.sampled_from('pq'), _INDICES, _SCORES), max_size=40),
    st.lists(_SCORES, min_size=6, max_size=6),
    st.lists(_SCORES, min_size=2, max_size=2).map(sorted),
)
def test_raising_threshold_only_removes(relations, object_scores, thresholds):
    ranked = sorted(relations, key=lambda r: -r.score)
    detections = [SceneObject(n, (0, 0, 1, 1), s) for n, s in zip('aabbcd', object_scores)]
    results = []
    for threshold in thresholds:
        selection = postprocessing.Selection(None, threshold, threshold, 1, 0.2, dict(p=1, q=2).get)
        kept = selection.select_relations(ranked, detections)
        results.append((set(map(id, kept)), selection.select_isolated_objects(detections, kept)))
    assert all(higher <= lower for lower, higher in zip(*results))
