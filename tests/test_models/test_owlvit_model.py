"""The components of ``owlvit_vrd``, and the predictions of its builtin weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData

from mmrahp import SceneGraphInferencer
from mmrahp.apis.models import load_generator
from mmrahp.models.classifiers.prompt import PromptClassifier
from mmrahp.models.detectors.owlvit_adapter import OwlViTAdapter, Queries, compute_detection_loss
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.resources import list_builtin_models

ABOVE, BELOW = [0.35, 0.1, 0.6, 0.65], [0.2, 0.35, 0.8, 0.95]


@pytest.fixture(scope='module')
def model():
    return load_generator('owlvit_vrd').requires_grad_(False)


def relate(model, vocabulary, *images):
    """The pair batch of images without pixels, each given as boxes in 0..1 and labels."""
    size = torch.tensor([640.0, 480])
    objects = [
        InstanceData(
            bboxes=torch.as_tensor(boxes) * size.repeat(2),
            labels=torch.as_tensor(labels),
            scores=torch.ones(len(labels)),
        )
        for boxes, labels in images
    ]
    pairs, sizes = list(map(model.select_pairs, objects)), size.expand(len(images), 2)
    compiled = model.compile_vocabulary(vocabulary, 'predcls')
    return model.relate([], RelationInputs(objects, pairs, sizes, compiled))


def probabilities(model, names, boxes, predicates):
    """Each predicate's probability for the pairs (0, 1) and (1, 0) of two objects."""
    output = model.classifier(relate(model, Vocabulary(names, predicates), (boxes, [0, 1])))
    return [dict(zip(predicates, row)) for row in model.classifier.probabilities(output).tolist()]


def test_builtin_head_is_under_8_mb():
    assert list_builtin_models()['owlvit_vrd'].stat().st_size < 8e6


@given(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.integers(0, 1000))
def test_relation_head_is_independent_of_batch(model, counts, seed):
    generator = torch.Generator().manual_seed(seed)
    scenes = []
    for count in counts:
        corners = torch.rand(count, 2, 2, generator=generator).sort(dim=1).values
        scenes.append((corners.flatten(1), torch.randint(100, (count,), generator=generator)))
    alone = torch.cat([relate(model, model.vocabulary, one).features for one in scenes])
    torch.testing.assert_close(
        relate(model, model.vocabulary, *scenes).features, alone, atol=1e-4, rtol=0
    )


def test_classifier_inflections_have_equal_scores(model):
    names, boxes = ['person', 'horse'], [ABOVE, BELOW]
    trained = probabilities(model, names, boxes, model.trained_vocabulary.predicates)[0]
    requested = probabilities(model, names, boxes, ['Riding', 'rides', 'juggling'])[0]
    assert requested['Riding'] == requested['rides'] == pytest.approx(trained['ride'], rel=1e-3)


def test_classifier_geometry_separates_riding_from_next_to(model):
    predicates, beside = ['ride', 'next to'], [[0.1, 0.3, 0.25, 0.95], [0.3, 0.3, 0.9, 0.95]]
    on_top = probabilities(model, ['woman', 'pony'], [ABOVE, BELOW], predicates)[0]
    apart = probabilities(model, ['woman', 'pony'], beside, predicates)[0]
    assert on_top['ride'] > on_top['next to'] and apart['ride'] < apart['next to']


def test_classifier_novel_predicate_has_own_prompt_score(model):
    vocabulary = Vocabulary(['person', 'horse'], ['ride', 'straddling', 'ridden by'])
    pairs, classifier = relate(model, vocabulary, ([ABOVE, BELOW], [0, 1])), model.classifier
    output = classifier(pairs)
    prompt_logits = PromptClassifier.compute_logits(
        classifier, output.relation, pairs.vocabulary.prompts, pairs
    )
    expected = prompt_logits + classifier.priors['relatedness'](pairs, None) - 1.5
    torch.testing.assert_close(output.logits[:, 1:], expected[:, 1:])


def test_canonicalize_predicate_aliases_share_key():
    assert (
        canonicalize_predicate('on the top of')
        == canonicalize_predicate('atop')
        != canonicalize_predicate('on')
    )


def test_adapter_select_merges_boxes_within_class():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.6, 0.5], [0.7, 0.7, 1, 1]])
    logits = torch.tensor([[0.6, 0.3], [0.2, 1e-9], [0.1, 1e-9]]).logit()
    boxes, labels, scores = OwlViTAdapter(1, 1, max_objects=3, score_power=1).select(logits, boxes)
    assert labels.tolist() == [0, 1, 0]
    torch.testing.assert_close(scores, torch.tensor([0.6, 0.3, 0.1]))
    torch.testing.assert_close(boxes[0], torch.tensor([0, 0, 0.525, 0.5]))


def test_detection_loss_has_one_positive_and_ignores_duplicates():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.6, 0.5], [0.7, 0.7, 1, 1]])
    logits = torch.zeros(3, 2, requires_grad=True)
    compute_detection_loss(logits, boxes, boxes[:1], torch.tensor([1])).backward()
    assert logits.grad.tolist() == [[0.5, -0.5], [0.5, 0], [0.5, 0.5]]


def test_queries_dissimilar_name_has_no_correction():
    basis = torch.eye(4)
    queries = Queries.from_embeddings(basis[[1, 3]], basis[:3], [False] * 2)
    assert queries.is_novel.tolist() == [False, True]
    torch.testing.assert_close(queries.keys.norm(dim=1), torch.tensor([1.0, 0.0]))


def test_detector_extra_objects_need_minimum_score(sample_images):
    inferencer = SceneGraphInferencer('owlvit_vrd')
    scenes, extras = (
        [inferencer.look(sample_images / f'{n}.jpg') for n in ('coffee', 'motorcycle')],
        inferencer.model.extra_objects,
    )

    def get_min_score(names):
        graphs = [inferencer.describe(scene, names, top=1000) for scene in scenes]
        return min((o.score for g in graphs for o in g.objects if o.label in extras), default=1)

    assert get_min_score(inferencer.vocabulary.objects[:-1]) < 0.2 < 0.25 < get_min_score(None)


@pytest.mark.parametrize('name', ['pedestrian', 'skateboarder', 'grandmother'])
def test_name_encoder_novel_person_names_wear_clothes(model, name):
    boxes = [[0.3, 0.1, 0.6, 0.95], [0.3, 0.25, 0.6, 0.6]]
    assert probabilities(model, [name, 'shirt'], boxes, ['wear'])[0]['wear'] > 0.5
