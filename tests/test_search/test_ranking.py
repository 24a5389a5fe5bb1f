"""Direct and indexed search with the default model. No test depends on its exact scores."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mmrahp import ImageIndex, InputError, SceneGraph, SceneObject, score_triplets, search_images
from mmrahp.apis.search import Query
from mmrahp.apis.search.estimation import estimate_scores
from mmrahp.apis.search.scoring import QueryScorer
from mmrahp.apis.search.storage import open_store
from mmrahp.apis.search.summaries import Summarizer

BOXES = [SceneObject('person', (20, 22, 512, 600)), SceneObject('hat', (156, 22, 373, 168))]
# "mug" is neither a default name nor a reference name of the detector.
BEST_IMAGES = {
    'person, wearing, hat': 'officer',
    '*, wearing, hat': 'officer',
    'person, *, hat': 'officer',
    'spoon, on, *': 'coffee',
    'mug, on, plate': 'coffee',
}


@pytest.fixture(scope='module')
def index(indexed_samples, model):
    return ImageIndex(indexed_samples / 'index', model)


def get_scores(hits):
    return {Path(hit.image).stem: hit.extra['score'] for hit in hits}


@pytest.mark.parametrize(('query', 'expected'), BEST_IMAGES.items())
def test_indexed_and_direct_search_agree(query, expected, index, indexed_samples, model):
    direct = search_images(query, indexed_samples / 'images', model=model)
    scores = get_scores(direct)
    assert [*scores][0] == expected and len(scores) == 6
    assert [*scores.values()] == sorted(scores.values(), reverse=True)
    assert get_scores(index.search(query)) == pytest.approx(scores, abs=0.03)
    # With a shortlist of one, the summaries alone decide.
    assert [*get_scores(index.search(query, top=1, shortlist=1))] == [expected]
    for hit in direct:
        assert hit.extra['score'] == max((r.score for r in hit.relations), default=0)
        for triplet in hit.triplets():
            assert all(name in ('*', actual) for name, actual in zip(query.split(', '), triplet))


def test_score_is_product_of_detections_and_given_box_probability(sample_images, model):
    [hit] = search_images('person, wearing, hat', sample_images / 'officer.jpg', model=model)
    relation = hit.relations[0]
    subject, target = hit.objects[relation.subject], hit.objects[relation.object]
    expected = subject.score * target.score * relation.predicate_score
    assert hit.extra['score'] == pytest.approx(expected, rel=1e-3)
    assert target.box == pytest.approx(BOXES[1].box, abs=30)
    assert hit.draw().width > 512


@pytest.mark.parametrize('query', ['*, wearing, *', '*, *, *'])
def test_estimates_approximate_scores(query, index, model):
    summarizer, scorer = Summarizer(model.model), QueryScorer(model.model, Query.parse(query))
    with open_store(index.directory) as store, torch.inference_mode():
        [records] = store.read_summaries(summarizer.dtype)
        estimates = estimate_scores(scorer, summarizer, [records], 6)
        # The second chunk is pruned by the best score of the first, the officer's.
        pruned = estimate_scores(scorer, summarizer, [records[5:], records[:5]], 1)
    assert pruned.max().item() == pytest.approx(estimates.max().item(), abs=0.05)
    expected = [score for _, score in sorted(get_scores(index.search(query)).items())]
    assert max(expected) > 0.2 and estimates.tolist() == pytest.approx(expected, abs=0.15)


def test_indexed_search_runs_no_image_model(index, model, monkeypatch):
    expected = index.search('person, wearing, hat', top=2)
    monkeypatch.setattr(type(model.model.encoder), 'extract_tokens', None)
    monkeypatch.setattr(type(model.model.detector), 'extract_features', None)
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(index.search, ['person, wearing, hat'] * 2, [2, 2])] == [expected] * 2


def test_search_mixed_inputs_lists_each_image_once(index, indexed_samples, model):
    path = indexed_samples / 'images' / 'officer.jpg'
    inputs = [index.directory, path, np.array(Image.open(path))]
    hits = search_images('person, wearing, hat', inputs, top=20, model=model)
    assert len(hits) == 7
    assert {(h.image, h.extra.get('input_index')) for h in hits[:2]} == {
        (str(path), None),
        (None, 2),
    }
    threshold = hits[1].extra['score']
    assert search_images('person, wearing, hat', inputs, 20, threshold, model=model) == hits[:2]


def test_search_absent_object_scores_zero(sample_images, model):
    [hit] = search_images('zebra, on, train', sample_images / 'coffee.jpg', model=model)
    assert (hit.extra['score'], hit.objects, hit.relations) == (0, [], [])


def test_search_does_not_relate_object_to_its_duplicate(sample_images, model):
    [hit] = search_images('woman, next to, person', sample_images / 'astronaut.jpg', model=model)
    assert hit.extra['score'] < 0.02


def test_search_unreadable_image_raises_or_is_reported(tmp_path, model):
    (path := tmp_path / 'a.jpg').write_text('text')
    with pytest.raises(InputError, match='a.jpg: not an image'):
        search_images('*, on, *', path, model=model)
    errors = []
    assert search_images('*, on, *', path, model=model, on_error=errors.append) == []
    assert len(errors) == 1


@pytest.mark.parametrize('options', [dict(top=0), dict(top=2.5), dict(threshold=2)])
def test_search_invalid_option_raises(index, options):
    with pytest.raises(InputError, match=next(iter(options))):
        index.search('*, on, *', **options)


def test_score_triplets_equals_predcls_probabilities(sample_images, model):
    scene = model.look(sample_images / 'officer.jpg')
    graph = model.describe(scene, None, ['wearing', 'on'], 4, boxes=BOXES, predicates_per_pair=2)
    expected = {(r.subject, r.predicate, r.object): r.predicate_score for r in graph.relations}
    triplets = [(1, 'on', 0), (0, 'wearing', 1), (1, 'wearing', 0)]
    scores = score_triplets(scene, BOXES, [*triplets, (0, ' Wearing', 1)], model=model)
    assert scores == pytest.approx([expected[t] for t in (*triplets, triplets[1])], rel=1e-3)
    assert scores[1] > 10 * scores[2]
    boxes = [dict(label='person', box=BOXES[0].box), dict(box=BOXES[1].box)]
    assert score_triplets(scene, boxes, triplets, model=model) == pytest.approx(scores[:3], abs=0.1)


@pytest.mark.parametrize(
    'triplet', [(0, 'on', 0), (0, 'on', 2), (-1, 'on', 0), ('hat', 'on', 0), 'abc']
)
def test_score_triplets_invalid_triplet_raises(triplet):
    with pytest.raises(InputError, match='triplets'):
        score_triplets('unread.jpg', BOXES, [triplet])


@pytest.mark.parametrize(('shortlist', 'expected_count'), [(None, 9), (12, 12), (1, 2)])
def test_search_scores_whole_shortlist(shortlist, expected_count, index, monkeypatch):
    scores = iter(range(1, 99))
    monkeypatch.setattr(index, '_list_candidates', lambda _store, _scorer, count: [1] * count)
    monkeypatch.setattr(
        QueryScorer, 'score_image', lambda *_: SceneGraph(None, 1, 1, extra={'score': next(scores)})
    )
    hits = index.search('person, wearing, hat', top=2, shortlist=shortlist)
    assert [hit.extra['score'] for hit in hits] == [expected_count, expected_count - 1]


def test_crowd_does_not_displace_other_objects(model):
    crowd = [SceneObject('person', (x, 0, x + 1, 1), 0.9) for x in range(20)]
    bicycle, noise = (
        SceneObject('bicycle', (0, 0, 1, 1), 0.3),
        SceneObject('kite', (0, 0, 1, 1), 0.005),
    )
    for query, expected in (('*, riding, *', 9), ('person, riding, bicycle', 7)):
        selected = QueryScorer(model.model, Query.parse(query))._select_objects(
            [*crowd, bicycle, noise]
        )
        assert bicycle in selected and [o for o in selected if o != bicycle] == crowd[:expected]
