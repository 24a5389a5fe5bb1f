"""A dataset's split decides which prompts a classifier is trained on."""

import pytest
import torch

from mmrahp import Relation, SceneGraph, SceneObject
from mmrahp.models.classifiers import PairBatch
from mmrahp.registry import CLASSIFIERS, DATASETS
from mmrahp.structures.jsonl import write_graphs
from mmrahp.structures.vocabulary import Vocabulary

BANK = dict(type='EmbeddedPromptBank', super_entities='coarse')


@pytest.mark.parametrize(
    'config',
    [
        dict(type='FixedPromptClassifier'),
        dict(type='RAHPClassifier', bank=BANK, select_with='relation'),
    ],
    ids=lambda config: config['type'],
)
def test_classifier_in_training_encodes_no_novel_prompt(tmp_path, monkeypatch, config):
    objects = [SceneObject('person', (0, 0, 9, 9)), SceneObject('bike', (5, 5, 30, 30))]
    relations = [Relation(0, 'ride', 1), Relation(0, 'on', 1)]
    write_graphs(tmp_path / 'train.jsonl', [SceneGraph('a.jpg', 64, 48, objects, relations)])
    dataset = DATASETS.build(
        dict(
            type='JsonLinesDataset',
            data_root=tmp_path,
            ann_file='train.jsonl',
            objects='person, bike',
            predicates='ride, on',
            novel_predicates=['Ride'],
        )
    )
    vocabulary = Vocabulary.from_dict(dataset.metainfo['vocabulary'])
    classifier = CLASSIFIERS.build(dict(config, in_channels=4, vocabulary=vocabulary))
    encoded_predicates, get_predicates = [], classifier.get_predicates

    def record_predicates(vocabulary):
        predicates = get_predicates(vocabulary)
        encoded_predicates.extend(predicates)
        return predicates

    monkeypatch.setattr(classifier, 'get_predicates', record_predicates)
    targets = torch.from_numpy(dataset[0]['relations'][:, 2])
    pairs = PairBatch(torch.ones(1, 4))
    output = classifier.train()(pairs)
    assert classifier.loss(pairs, output, targets)['loss_predicate'] > 0
    assert (targets.tolist(), set(encoded_predicates), output.logits.shape[1]) == ([1], {'on'}, 1)
    assert classifier.eval()(pairs).logits.shape[1] == 2
    assert set(encoded_predicates) == {'ride', 'on'}
