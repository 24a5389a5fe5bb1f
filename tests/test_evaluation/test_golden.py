"""The reference evaluators' values, from files and through MMEngine's evaluator."""

import json
import re

import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData

from mmrahp.evaluation.files import Protocol, evaluate_files
from mmrahp.registry import DATASETS, METRICS
from mmrahp.structures.jsonl import read_graphs


def evaluate_golden_files(shared_data, task, **options):
    golden = shared_data / 'golden/sgg'
    protocol = Protocol(predicates=shared_data / 'vrd/predicates.json', novel='vrd', **options)
    return evaluate_files(golden / 'truth.jsonl', golden / f'{task}.jsonl', protocol)


@pytest.mark.parametrize('task', ['SGDet', 'PredCls'])
def test_evaluate_files_golden_data_recalls_match_reference(shared_data, task):
    expected = json.loads((shared_data / 'golden/sgg/expected.json').read_text())[task.lower()]
    report = evaluate_golden_files(shared_data, task.lower())
    assert report.task == task
    assert len(expected) == 30
    actual = {key: report.metrics[re.sub('^(base|novel)_', r'\1/', key)] for key in expected}
    assert actual == pytest.approx(expected, abs=1e-4)


def test_evaluate_files_golden_data_open_images_score_matches_reference(shared_data):
    metrics = evaluate_golden_files(shared_data, 'sgdet', open_images=True).metrics
    expected = {'pooled_R@50': 22.9333, 'wmAP_rel': 3.0981, 'wmAP_phr': 6.3566, 'score_wtd': 8.3685}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize('task', ['sgdet', 'predcls'])
def test_scene_graph_metric_golden_data_matches_evaluate_files(shared_data, task):
    vrd = shared_data / 'vrd'
    common = dict(
        type='JsonLinesDataset',
        objects=vrd / 'objects.json',
        predicates=vrd / 'predicates.json',
        test_mode=True,
    )
    dataset = DATASETS.build(
        dict(
            common,
            data_root=shared_data / 'golden/sgg',
            ann_file='truth.jsonl',
            novel_predicates='vrd',
            pipeline=[dict(type='Resize', short_side=100), dict(type='PackSceneGraph')],
        )
    )
    samples, vocabulary = [], dataset.vocabulary
    for item, graph in zip(dataset, read_graphs(shared_data / f'golden/sgg/{task}.jsonl')):
        sample = item['data_samples']
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor([o.box for o in graph.objects], dtype=torch.float32),
            labels=torch.tensor([vocabulary.object_ids[o.label] for o in graph.objects]),
        )
        sample.pred_relations = InstanceData(
            pairs=torch.tensor([(r.subject, r.object) for r in graph.relations]),
            labels=torch.tensor([vocabulary.predicate_ids[r.predicate] for r in graph.relations]),
            scores=torch.tensor([r.score for r in graph.relations]),
        )
        samples.append(sample)

    train_path = shared_data / 'golden/sgg/predcls.jsonl'
    train = dict(common, data_root=train_path.parent, ann_file=train_path.name)
    metric = METRICS.build(dict(type='SceneGraphMetric', open_images=True, zero_shot=train))
    evaluator = Evaluator(metric)
    evaluator.dataset_meta = dataset.metainfo
    # The last three are the padding that a sampler adds to give all ranks equally many.
    evaluator.process(samples + samples[:3])
    expected = evaluate_golden_files(shared_data, task, open_images=True, train=train_path).metrics
    assert 'zR@50' in expected
    assert evaluator.evaluate(len(dataset)) == pytest.approx(expected, abs=1e-9)
