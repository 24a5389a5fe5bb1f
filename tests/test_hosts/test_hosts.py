"""The behavior that all hosts share, on the tiny configs."""

import copy

import numpy as np
import pytest
import torch

from mmrahp.encoders.precision import has_native_bfloat16
from mmrahp.engine.checkpoint import load_model
from mmrahp.engine.runner import Runner
from mmrahp.models.vocabulary import TASKS
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from tests.test_hosts.tiny import (
    HOSTS,
    build_model,
    diversify_queries,
    load_tiny_detector_config,
    load_tiny_host_config,
    load_training_batch,
    train_model,
)

ADAPTERS = dict(
    pe_net='FasterRCNNAdapter', sgtr='DETRAdapter', vs3='GLIPAdapter', ovsgtr='GroundingDINOAdapter'
)


def compute_total_loss(model, inputs, samples):
    return model.parse_losses(model.train()(inputs, samples, mode='loss'))[0]


def has_gradient(module):
    return any(weight.grad is not None and weight.grad.any() for weight in module.parameters())


def assert_valid_prediction(sample):
    objects, relations = sample.pred_instances, sample.pred_relations
    assert len(objects) >= 2 and len(relations) >= 2
    height, width = sample.ori_shape
    assert objects.bboxes.min() >= 0
    # GLIP's decoded x2 and y2 are inclusive, so they may exceed the size by one input pixel.
    assert (objects.bboxes <= torch.tensor([width, height] * 2) + 2).all()
    assert (relations.pairs[:, 0] != relations.pairs[:, 1]).all()
    assert relations.scores[0] > 0 and (relations.scores.diff() <= 0).all()
    expected_scores = objects.scores[relations.pairs].prod(dim=1) * relations.predicate_scores
    torch.testing.assert_close(relations.scores, expected_scores)


def remove_objects(sample):
    sample = copy.deepcopy(sample)
    sample.gt_instances, sample.gt_relations = sample.gt_instances[:0], sample.gt_relations[:0]
    sample.set_metainfo({'ori_bboxes': np.zeros((0, 4))})
    return sample


@pytest.mark.parametrize('classifier', ['native', 'fixed_prompt', 'rahp'])
@pytest.mark.parametrize('host', HOSTS)
def test_host_in_each_task_trains_and_predicts(host, classifier, image_dataset, tmp_path):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, task='sgdet', classifier=classifier)
    cfg.model.classifiers.rahp.select_with = 'relation'
    model, (inputs, samples) = diversify_queries(build_model(cfg)), load_training_batch(cfg)
    for model.task in TASKS:
        model.zero_grad()
        loss = compute_total_loss(model, inputs, samples)
        loss.backward()
        assert loss.isfinite()
        if (host, model.task) != ('pe_net', 'sgdet'):  # An untrained detector labels no box.
            assert has_gradient(model.relation_head)
        with torch.no_grad():
            [result] = model.eval()(inputs[:1], copy.deepcopy(samples[:1]), mode='predict')
        assert_valid_prediction(result)
        objects = result.pred_instances
        if model.task != 'sgdet':
            assert np.allclose(objects.bboxes, result.ori_bboxes)
        if model.task == 'predcls':
            assert objects.labels.equal(result.gt_instances.labels)


@pytest.mark.parametrize('host', HOSTS)
def test_generic_host_with_each_adapter_trains_and_predicts(host, image_dataset, tmp_path):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, 1)
    cfg.model = dict(
        type='Host',
        vocabulary=None,
        detector=dict(cfg.model.detector, type=ADAPTERS[host]),
        frozen=[''],
        relation_head=dict(type='VS3Head', width=16),
        classifiers=dict(linear=dict(type='LinearClassifier')),
        classifier='linear',
    )
    cfg.custom_hooks = []
    runner = Runner.for_training(cfg)
    runner._init_model_weights()
    initial_weights = copy.deepcopy(runner.model.state_dict())
    runner._init_model_weights = lambda: None
    runner.train()
    model = load_model(tmp_path / 'iter_1.pth')
    changed_keys = [k for k, w in model.state_dict().items() if not w.equal(initial_weights[k])]
    assert {key.split('.')[0] for key in changed_keys} == {'relation_head', 'classifier'}
    inputs, samples = load_training_batch(cfg, 1)
    for model.task in TASKS:
        with torch.no_grad():
            assert_valid_prediction(model(inputs, copy.deepcopy(samples), mode='predict')[0])


@pytest.mark.parametrize('host', HOSTS)
def test_sgcls_with_other_gt_labels_gives_equal_predictions(host, image_dataset, tmp_path):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, task='sgcls', classifier='native')
    model, (inputs, [sample]) = build_model(cfg).eval(), load_training_batch(cfg, 1)
    relabeled = copy.deepcopy(sample)
    relabeled.gt_instances.labels = sample.gt_instances.labels.roll(1) // 2
    with torch.no_grad():
        first, second = model(inputs * 2, [sample, relabeled], mode='predict')
    assert_valid_prediction(first)
    assert first.pred_instances.labels.equal(second.pred_instances.labels)
    assert first.pred_relations.scores.equal(second.pred_relations.scores)


@pytest.mark.parametrize('classifier', ['native', 'rahp'])
@pytest.mark.parametrize('host', HOSTS)
def test_host_without_relations_or_objects_has_finite_gradients(
    host, classifier, image_dataset, tmp_path
):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, task='sgdet', classifier=classifier)
    cfg.model.classifiers.rahp.select_with = 'relation'
    model, (inputs, [sample]) = build_model(cfg), load_training_batch(cfg, 1)
    empty_sample, single_object_sample = remove_objects(sample), remove_objects(sample)
    single_object_sample.gt_instances = sample.gt_instances[:1]
    single_object_sample.set_metainfo({'ori_bboxes': sample.ori_bboxes[:1]})
    for model.task in TASKS:
        for sparse_sample in (empty_sample, single_object_sample):
            loss = compute_total_loss(model, inputs, [sparse_sample])
            loss.backward()
            assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
            with torch.no_grad():
                [result] = model.eval()(inputs, [copy.deepcopy(sparse_sample)], mode='predict')
            assert model.task == 'sgdet' or not len(result.pred_relations)


@pytest.mark.parametrize('host', HOSTS)
def test_host_in_mixed_precision_approximates_float32(host, image_dataset, tmp_path):
    if not has_native_bfloat16():
        pytest.skip('this CPU would emulate bfloat16')
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, task='sgdet')
    cfg.model.classifiers.rahp.select_with = 'relation'
    model, (inputs, samples) = diversify_queries(build_model(cfg)), load_training_batch(cfg)
    losses = []
    for is_mixed in (False, True):
        torch.manual_seed(0)
        with torch.autocast('cpu', enabled=is_mixed):
            model.task = 'sgcls'
            loss = compute_total_loss(model, inputs, samples)
            model.task = 'sgdet'
            with torch.no_grad():
                [result] = model.eval()(inputs[:1], copy.deepcopy(samples[:1]), mode='predict')
        assert_valid_prediction(result)
        loss.backward()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=0.1)


@pytest.mark.parametrize('host', ['vs3', 'ovsgtr'])
def test_object_prompt_includes_novel_names_only_at_test_time(host, image_dataset, tmp_path):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, task='sgdet', classifier='native')
    novel = (image_dataset / 'objects.txt').read_text().splitlines()[-1]
    cfg.train_dataloader.dataset.novel_objects = [novel]
    model, (inputs, samples) = build_model(cfg), load_training_batch(cfg)
    texts = []
    model.detector.language_model.register_forward_pre_hook(lambda _, args: texts.extend(args[0]))
    compute_total_loss(model, inputs, samples)
    assert novel not in texts[0].split('. ')
    texts.clear()
    model.set_vocabulary(Vocabulary([novel, 'Unheard_of'], model.vocabulary.predicates).to_dict())
    with torch.no_grad():
        [result] = model.eval()(inputs[:1], samples[:1], mode='predict')
    assert texts[0].removesuffix('. ') == f'{novel}. unheard of'
    assert_valid_prediction(result)
    assert set(result.pred_instances.labels.tolist()) <= {0, 1}


def test_retention_loss_equals_l1_distance_to_teacher(image_dataset, tmp_path):
    cfg = load_tiny_host_config(
        'ovsgtr', image_dataset, tmp_path, classifier='native', detector=dict(denoise=False)
    )
    cfg.load_from = cfg.teacher = train_model(cfg)
    cfg.model.classifier, cfg.work_dir = 'fixed_prompt', str(tmp_path / 'student')
    runner = Runner.for_training(cfg)
    runner.load_or_resume()
    runner.call_hook('before_train')
    model, (inputs, samples) = runner.model.train(), load_training_batch(cfg)
    assert model(inputs, samples, mode='loss')['loss_retention'].item() == pytest.approx(
        0, abs=1e-3
    )

    model.relation_head.mlp[3].bias.data += 1
    pair_count = sum(len(s.gt_instances) * (len(s.gt_instances) - 1) for s in samples)
    unrelated_ratio = 1 - sum(len(s.gt_relations) for s in samples) / pair_count
    # An offset of 1 in each of 64 dimensions, in two decoder layers and the proposals.
    expected = 0.1 * 64 * 3 * unrelated_ratio
    assert model(inputs, samples, mode='loss')['loss_retention'].item() == pytest.approx(
        expected, 1e-3
    )
    assert not any('teacher' in key for key in model.state_dict())
    with pytest.raises(InputError, match='not a valid teacher for this model'):
        model.set_teacher({}, 'detector.pth')


@pytest.mark.parametrize(
    'host, source, target',
    [
        ('pe_net', 'roi_head.bbox_head.shared_fcs.1.weight', 'union_fcs.1.weight'),
        ('sgtr', 'bbox_head.fc_reg.weight', 'role_boxes.1.6.weight'),
    ],
)
def test_load_from_mmdetection_checkpoint_initializes_detector_and_head(
    host, source, target, image_dataset, tmp_path
):
    trained = load_model(
        train_model(load_tiny_detector_config(host, image_dataset, tmp_path / 'detector'))
    )
    # MMDetection's format: keys without a prefix, and another class count.
    weights = trained.detector.state_dict()
    class_key = next(key for key in weights if key.endswith('fc_cls.weight'))
    torch.save(
        {'state_dict': {**weights, class_key: weights[class_key][:3]}}, tmp_path / 'mmdet.pth'
    )
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, classifier='native')
    cfg.load_from = str(tmp_path / 'mmdet.pth')
    runner = Runner.for_training(cfg)
    runner.load_or_resume()
    assert runner.model.detector.get_parameter(source).equal(weights[source])
    assert runner.model.relation_head.get_parameter(target).equal(weights[source])
    log = next(tmp_path.glob('2*/*.log')).read_text()
    assert f'of another shape (detector.{class_key}' in log


def test_vs3_with_ema_and_frequency_bias_tests_and_resumes(image_dataset, tmp_path):
    cfg = load_tiny_host_config(
        'vs3', image_dataset, tmp_path, task='predcls', classifier='closed_set'
    )
    cfg.custom_hooks.append(dict(type='EMAHook', momentum=0.001))
    checkpoint = train_model(cfg)
    runner = Runner.for_testing(cfg, checkpoint)
    # Two steps barely change the weights, so this is the frequency table's recall.
    assert runner.test()['R@50'] > 60
    cfg.resume, cfg.train_cfg.max_iters = True, 3
    assert train_model(cfg).endswith('iter_3.pth')


def test_host_with_unknown_name_in_config_raises(image_dataset, tmp_path):
    for model_cfg, cause in [
        (dict(classifier='linear'), 'not one of .*rahp'),
        (dict(frozen=['bakbone']), 'no submodule bakbone'),
        (dict(detector=dict(test_cfg=dict(rpn=dict(nms=dict(type='print'))))), 'NMS type'),
    ]:
        with pytest.raises(InputError, match=cause):
            build_model(load_tiny_host_config('pe_net', image_dataset, tmp_path, **model_cfg))
