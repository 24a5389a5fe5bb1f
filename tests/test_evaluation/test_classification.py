"""mAP, mAUC and verb_AUC, from files and through MMEngine's evaluator."""

import json
import random
import runpy
from itertools import permutations

import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData

from mmrahp.evaluation.classification import METRIC_KEYS
from mmrahp.evaluation.files import evaluate_files
from mmrahp.registry import DATASETS, METRICS

OBJECTS = [{'label': 'person', 'box': [0, 0, 9, 9]}, {'label': 'horse', 'box': [0, 9, 50, 40]}]
# The scores of 'ride' in ten images. None stands for a triplet without a prediction.
POSITIVE_SCORES = [0.9, 0.8, 0.5, 0.3, None]
NEGATIVE_SCORES = [0.7, 0.5, 0.2, 0.1, None]
# The precision at each positive is 1/1, 2/2, 3/5, 4/6 and 5/10.
EXPECTED_AP = 100 * (1 + 1 + 3 / 5 + 4 / 6 + 5 / 10) / 5
# The negatives below each positive, where a tie counts half.
EXPECTED_AUC = 100 * (5 + 5 + 3.5 + 3 + 0.5) / 25


def make_relation(predicate, **extra):
    return {'subject': 0, 'predicate': predicate, 'object': 1, **extra}


def make_graphs(other_relations=()):
    """Ground truth and predictions. The images with a negative also have ``other_relations``."""
    ground_truths, predictions = [], []
    for index, score in enumerate(POSITIVE_SCORES + NEGATIVE_SCORES):
        graph = {'image': f'{index}.jpg', 'objects': OBJECTS}
        labels = {'relations': [make_relation('ride')], 'negative_relations': []}
        if index >= len(POSITIVE_SCORES):
            negatives = [make_relation('ride'), make_relation('eat')]
            labels = {'relations': list(other_relations), 'negative_relations': negatives}
        ground_truths.append(graph | labels)
        relations = [make_relation('ride', score=score)] if score else []
        predictions.append(graph | {'relations': relations})
    return ground_truths, predictions


def evaluate_graphs(directory, ground_truths, predictions):
    paths = directory / 'ground_truth.jsonl', directory / 'predictions.jsonl'
    for path, graphs in zip(paths, (ground_truths, predictions)):
        path.write_text(''.join(json.dumps(graph) + '\n' for graph in graphs))
    return evaluate_files(*paths)


def select_metrics(metrics):
    return {key: metrics[key] for key in METRIC_KEYS if key in metrics}


def test_evaluate_files_negative_relations_give_known_ap_and_auc(tmp_path):
    report = evaluate_graphs(tmp_path, *make_graphs([make_relation('feed')]))
    expected = {'mAP': EXPECTED_AP, 'mAUC': EXPECTED_AUC, 'verb_AUC': EXPECTED_AUC}
    assert select_metrics(report.metrics) == pytest.approx(expected)
    assert report.to_dict()['per_predicate']['ride']['AP'] == pytest.approx(EXPECTED_AP)
    assert 'Labeled triplets: mAP 75.33   mAUC 68.00   verb_AUC 68.00' in str(report)
    assert '12 of 20 labeled triplets have no prediction' in str(report)
    assert report.format_predicate_table().splitlines()[1].split()[3:5] == ['75.33', '68.00']


def test_evaluate_files_unrelated_pairs_count_in_map_but_not_in_verb_auc(tmp_path):
    report = evaluate_graphs(tmp_path, *make_graphs())
    expected = {'mAP': EXPECTED_AP, 'mAUC': EXPECTED_AUC}
    assert select_metrics(report.metrics) == pytest.approx(expected)
    assert 'No verb_AUC: no group has 5 positive and 5 negative triplets.' in report.notes
    # 'eat' occurs only as a negative, so it is not in the mean.
    assert (report.image_count, report.metrics['mR@20']) == (5, 80)


def test_evaluate_files_predicted_boxes_omit_classification_metrics(tmp_path):
    ground_truths, predictions = make_graphs()
    predictions[0] |= {'objects': OBJECTS[::-1]}
    report = evaluate_graphs(tmp_path, ground_truths, predictions)
    assert select_metrics(report.metrics) == {}
    assert 'require predictions on the ground-truth boxes' in report.notes[0]


@pytest.mark.parametrize('name', ['vcoco', 'vsr'])
def test_classification_metrics_research_data_match_reference(shared_data, tmp_path, name):
    root, generator = shared_data / name, random.Random(0)
    ground_truths = list(map(json.loads, (root / 'val.jsonl').read_text().splitlines()))
    predicates = json.loads((root / 'predicates.json').read_text())
    predictions = {}
    for graph in ground_truths:
        positives = {(r['subject'], r['predicate'], r['object']) for r in graph['relations']}
        # Scores are coarse, so that they tie, and a fifth of the triplets have none.
        relations = [
            dict(subject=s, predicate=p, object=o, score=(step + 2 * ((s, p, o) in positives)) / 8)
            for s, o in permutations(range(min(len(graph['objects']), 4)), 2)
            for p in predicates
            if (step := generator.randrange(5))
        ]
        predictions[graph['image']] = graph | {'relations': relations, 'negative_relations': []}
    reference = runpy.run_path(str(shared_data.parent / 'tools/triplet_metrics.py'))
    expected = reference['compute_metrics'](ground_truths, predictions.values())
    expected = {key: value for key, value in expected.items() if value is not None}
    assert expected['mAUC'] > 55
    report = evaluate_graphs(tmp_path, ground_truths, predictions.values())
    assert select_metrics(report.metrics) == pytest.approx(expected, abs=0.005)

    dataset = DATASETS.build(
        dict(
            type='JsonLinesDataset',
            data_root=root,
            ann_file='val.jsonl',
            objects=sorted({item['label'] for g in ground_truths for item in g['objects']}),
            predicates=predicates,
            pipeline=[dict(type='PackSceneGraph')],
            test_mode=True,
        )
    )
    evaluator = Evaluator(METRICS.build(dict(type='SceneGraphMetric', classwise=True)))
    evaluator.dataset_meta = dataset.metainfo
    for index in range(len(dataset)):
        sample = dataset[index]['data_samples']
        relations = predictions[sample.img_path.removeprefix(f'{root}/')]['relations']
        sample.pred_instances = sample.gt_instances
        sample.pred_relations = InstanceData(
            pairs=torch.tensor([(r['subject'], r['object']) for r in relations]),
            labels=torch.tensor([predicates.index(r['predicate']) for r in relations]),
            scores=torch.tensor([r['score'] for r in relations]),
        )
        evaluator.process([sample])
    metrics = evaluator.evaluate(len(dataset))
    assert select_metrics(metrics) == pytest.approx(expected, abs=0.005)
    average_precisions = [value for key, value in metrics.items() if key.endswith('/AP')]
    assert sum(average_precisions) / len(average_precisions) == pytest.approx(metrics['mAP'])
