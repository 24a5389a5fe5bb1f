import math

import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from mmrahp.encoders.base import build_encoder
from mmrahp.models.classifiers import PairBatch
from mmrahp.models.vocabulary import CompiledVocabulary
from mmrahp.prompts import EmbeddedPromptBank
from mmrahp.registry import CLASSIFIERS, LOSSES
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

SUPER_ENTITIES = {'person': ['man'], 'animal': ['horse']}
BANK = dict(type='EmbeddedPromptBank', super_entities=SUPER_ENTITIES)
# The last has no descriptions.
VOCABULARY = Vocabulary(['man', 'horse'], ['riding', 'feeding', 'outrunning'], (), ['feeding'])


def build_classifier(classifier_type, **cfg):
    torch.manual_seed(0)
    return CLASSIFIERS.build(
        dict(type=classifier_type, in_channels=6, vocabulary=VOCABULARY, **cfg)
    )


def build_pairs(count=3):
    generator = torch.Generator().manual_seed(1)
    return PairBatch(
        features=torch.randn(count, 6, generator=generator),
        labels=torch.tensor([[0, 1], [1, 0], [0, 0]])[:count],
        union=F.normalize(torch.randn(count, 512, generator=generator), dim=1),
    )


def compute_reference_score(relation, union, predicate, entity=True, region=True, dynamic=True):
    """Eq. 3 to 7 for one pair and predicate, from the prompts' texts."""
    bank, clip, mixed = EmbeddedPromptBank(SUPER_ENTITIES), build_encoder(), []
    for subject in ('a person', 'an animal'):
        for target in ('a person', 'an animal'):
            endpoints = (subject, target) if entity else ('something', 'something')
            score = (
                clip.encode_text([f'A photo of {endpoints[0]} {predicate} {endpoints[1]}'])[0]
                @ relation
            )
            texts = bank.descriptions('person', predicate, 'person') if region else ()
            if texts:
                prompts = clip.encode_text([f'A region that reflects {text}' for text in texts])
                ranked = sorted(prompts, key=lambda prompt: -float(prompt @ union))
                selected = ranked[:3] if dynamic else ranked
                score = 0.75 * score + 0.25 * sum(p @ relation for p in selected) / len(selected)
            mixed.append(score)
    return max(mixed)


@pytest.mark.parametrize(
    'entity, region, dynamic', [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 1, 1), (1, 1, 0), (1, 1, 1)]
)
@torch.no_grad()
def test_rahp_classifier_with_each_table_4_option_follows_equations(entity, region, dynamic):
    options = dict(entity_prompts=entity, region_prompts=region, dynamic_selection=dynamic)
    pairs = build_pairs()
    output = build_classifier('RAHPClassifier', bank=BANK, **options).eval()(pairs)
    expected = [
        [
            compute_reference_score(r, u, name, entity, region, dynamic)
            for name in VOCABULARY.predicates
        ]
        for r, u in zip(output.relation, pairs.union)
    ]
    torch.testing.assert_close(output.logits, torch.tensor(expected) / 0.07 - 4.6)


@torch.no_grad()
def test_fixed_prompt_classifier_equals_rahp_without_both_levels():
    ablated = build_classifier(
        'RAHPClassifier', bank=BANK, entity_prompts=False, region_prompts=False
    )
    logits = build_classifier('FixedPromptClassifier').eval()(build_pairs()).logits
    torch.testing.assert_close(logits, ablated.eval()(build_pairs()).logits)


@torch.no_grad()
def test_get_union_features_encodes_enclosing_box():
    import open_clip

    ramp = torch.arange(120 * 160).reshape(120, 160)
    image = torch.stack([ramp % 160, ramp // 160 * 2, ramp % 40 * 6]).to(torch.uint8)
    boxes = torch.tensor([[[10.0, 20, 50, 60], [40, 30, 90, 100]]])
    pairs = PairBatch(
        torch.zeros(2, 6), None, torch.cat([boxes, boxes.flip(1)]), [image], torch.zeros(2).long()
    )
    union = build_classifier('RAHPClassifier', bank=BANK).get_union_features(pairs)
    crop = Image.fromarray(image.permute(1, 2, 0).numpy()).crop((10, 20, 90, 100))
    pixels = open_clip.image_transform(224, is_train=False)(crop)[None]
    expected = build_encoder().model.encode_image(
        pixels.to(build_encoder().device), normalize=True
    )[0]
    assert torch.equal(union[0], union[1]) and union[0] @ expected.cpu() > 0.999


@torch.no_grad()
def test_explain_lists_descriptions_selected_by_union_feature():
    classifier, pairs = build_classifier('RAHPClassifier', bank=BANK).eval(), build_pairs()
    texts = EmbeddedPromptBank(SUPER_ENTITIES).descriptions('person', 'riding', 'animal')
    prompts = build_encoder().encode_text([f'A region that reflects {text}' for text in texts])
    relation = classifier(pairs).relation
    selected = (prompts @ pairs.union[1]).topk(3).indices
    expected = {texts[i]: float(prompts[i] @ relation[1]) for i in selected}
    pair = PairBatch(pairs.features[[1]], pairs.labels[[1]], union=pairs.union[[1]])
    assert dict(classifier.explain(relation[[1]], pair, 0)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize('adapter', [None, dict(type='PromptAdapter')])
def test_training_prompts_exclude_novel_predicates(adapter, monkeypatch):
    clip, encoded_texts = build_encoder(), []
    encode = clip.encode_text
    monkeypatch.setattr(
        clip, 'encode_text', lambda t, *a, **k: encoded_texts.extend(t) or encode(t, *a, **k)
    )
    classifier = build_classifier('RAHPClassifier', bank=BANK, projection=(512,), adapter=adapter)
    probabilities = classifier.probabilities(classifier(build_pairs()))
    descriptions = EmbeddedPromptBank(SUPER_ENTITIES).descriptions('person', 'feeding', 'animal')
    assert encoded_texts and not [
        t for t in encoded_texts if 'feeding' in t or t.endswith(descriptions)
    ]
    assert probabilities[:, 1].eq(0).all() and probabilities[:, [0, 2]].gt(0).all()


@pytest.mark.parametrize(
    'classifier_type', ['LinearClassifier', 'FixedPromptClassifier', 'RAHPClassifier']
)
def test_classifier_loss_without_pairs_is_zero_and_reaches_every_weight(classifier_type):
    distillation = dict(type='DistillationLoss', target='union')
    cfg = {} if classifier_type == 'LinearClassifier' else dict(distillation=distillation)
    classifier = build_classifier(
        classifier_type, **cfg, **(dict(bank=BANK) if classifier_type == 'RAHPClassifier' else {})
    )
    pairs = build_pairs(0)
    total = sum(classifier.loss(pairs, classifier(pairs), torch.zeros(0).long()).values())
    total.backward()
    assert total == 0 and all(weight.grad is not None for weight in classifier.parameters())


def test_linear_classifier_maps_known_names_and_rejects_unknown_names():
    classifier, pairs = build_classifier('LinearClassifier').eval(), build_pairs()
    before = classifier.probabilities(classifier(pairs))
    assert before[:, 1].eq(0).all()
    vocabulary = Vocabulary(['man'], ['Outrunning', 'riding'])
    prompts = classifier.compile_vocabulary(vocabulary)
    pairs.vocabulary = CompiledVocabulary(vocabulary, prompts=prompts)
    torch.testing.assert_close(
        classifier.probabilities(classifier.predict(pairs)), before[:, [2, 0]]
    )
    with pytest.raises(InputError, match='not trained on juggling'):
        classifier.compile_vocabulary(Vocabulary(['man'], ['juggling']))


def test_losses_match_known_values():
    logits, targets = torch.tensor([[0.0, math.log(3)]]), torch.tensor([[1.0, 0.0]])
    focal = (0.25 * 0.5**2 * math.log(2) + 0.75 * 0.75**2 * math.log(4)) / 2
    assert LOSSES.build(dict(type='FocalLoss'))(logits, targets, 1) == pytest.approx(focal)
    assert LOSSES.build(dict(type='FocalLoss'))(logits, targets) == pytest.approx(400 * focal)

    logits, targets = torch.tensor([[1.0, 2, 3], [0, 1, 0]]), torch.tensor([[0.0, 1], [0, 0]])
    entropy = F.cross_entropy(logits, torch.tensor([1, 2]), torch.tensor([1, 1, 0.1]))
    loss = LOSSES.build(dict(type='CrossEntropyLoss', background_weight=0.1))
    torch.testing.assert_close(loss(logits, targets), entropy)

    distillation = LOSSES.build(dict(type='DistillationLoss'))
    assert distillation(torch.tensor([[1.0, 0]]), torch.tensor([[0.6, 0.8]])) == pytest.approx(12)


@pytest.mark.parametrize('loss', ['FocalLoss', 'CrossEntropyLoss'])
def test_losses_are_independent_of_pair_count(loss):
    distillation = dict(type='DistillationLoss', target='union')
    classifier = build_classifier(
        'FixedPromptClassifier', loss=dict(type=loss), distillation=distillation
    )
    pairs, targets = build_pairs(), torch.tensor([0, -1, 2])
    repeated = PairBatch(pairs.features.repeat(50, 1), union=pairs.union.repeat(50, 1))
    expected = classifier.loss(pairs, classifier(pairs), targets)
    actual = classifier.loss(repeated, classifier(repeated), targets.repeat(50))
    assert min(expected.values()) > 0
    torch.testing.assert_close(actual, expected)
