"""The Runner's schedules, seeds and input checks, on a generated dataset and tiny models."""

import json
import math
import os
import subprocess

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from PIL import Image

from mmrahp.engine import launch
from mmrahp.engine.checkpoint import read_checkpoint
from mmrahp.engine.runner import Runner
from mmrahp.registry import MODELS
from mmrahp.utils.errors import InputError
from mmrahp.utils.resources import configs_dir

# Runners that start within one second share MMEngine's named logger.
pytestmark = pytest.mark.filterwarnings('ignore:.*has been created:UserWarning')

TINY_DETECTOR = dict(
    backbone=dict(depth=18, stem_channels=4, base_channels=4),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=4),
    rpn_head=dict(in_channels=4, feat_channels=4),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=4), bbox_head=dict(in_channels=4, fc_out_channels=8)
    ),
)


@MODELS.register_module(force=True)
class ScalarModel(BaseModel):
    def __init__(self, vocabulary):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, data_samples, mode):
        return dict(loss=self.weight)


class RateRecorder(Hook):
    def __init__(self):
        self.rates = []

    def before_train_iter(self, runner, **_):
        self.rates.append(runner.optim_wrapper.param_groups[0]['lr'])


def write_dataset(directory, predicates=('on', 'riding')):
    """Two near-duplicate riders and a horse, with one relation for each predicate."""
    directory.mkdir()
    Image.new('RGB', (64, 64), 'gray').save(directory / 'image.png')
    boxes = [('man', [0, 0, 30, 30]), ('man', [1, 0, 30, 30]), ('horse', [10, 20, 60, 60])]
    graph = dict(
        image='image.png',
        objects=[dict(label=label, box=box) for label, box in boxes],
        relations=[dict(subject=0, predicate=name, object=2) for name in predicates],
    )
    (directory / 'train.jsonl').write_text(json.dumps(graph))
    (directory / 'objects.txt').write_text('man\nhorse\n')
    (directory / 'predicates.txt').write_text('\n'.join(predicates))
    pipeline = [dict(type='LoadPhoto'), dict(type='PackSceneGraph')]
    return dict(
        type='JsonLinesDataset', data_root=str(directory), ann_file='train.jsonl', pipeline=pipeline
    )


@pytest.fixture
def cfg(tmp_path):
    config = Config.fromfile(configs_dir() / '_base_' / 'default_runtime.py')
    sampler, dataset = dict(type='InfiniteSampler'), write_dataset(tmp_path / 'data')
    config.update(
        work_dir=str(tmp_path / 'run'),
        log_level='WARNING',
        model=dict(type='ScalarModel', vocabulary=None),
        train_dataloader=dict(batch_size=1, sampler=sampler, dataset=dataset),
        train_cfg=dict(type='IterBasedTrainLoop', max_iters=4),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1.0)),
        param_scheduler=[dict(type='CosineAnnealingLR', by_epoch=False)],
    )
    return config


@pytest.fixture
def host_cfg(cfg):
    cfg.model = Config.fromfile(configs_dir() / '_base_' / 'models' / 'pe_net.py').model
    classifiers = dict(native=dict(type='LinearClassifier'))
    model = dict(detector=TINY_DETECTOR, relation_head=dict(width=8), classifiers=classifiers)
    cfg.merge_from_dict(dict(model=dict(model, classifier='native', backbone_weights=None)))
    cfg.train_cfg.max_iters, cfg.optim_wrapper.optimizer.lr = 1, 1e-3
    return cfg


def record_rates(cfg):
    """Train, and return the learning rate of each iteration."""
    runner, recorder = Runner.for_training(cfg), RateRecorder()
    runner.register_hook(recorder)
    runner.train()
    return recorder.rates


def train_checkpoint(cfg, name):
    cfg.work_dir = f'{cfg.work_dir}_{name}'
    record_rates(cfg)
    return f'{cfg.work_dir}/iter_{cfg.train_cfg.max_iters}.pth'


@pytest.mark.parametrize('paramwise_cfg', [None, dict(bias_lr_mult=2)])
@pytest.mark.parametrize('rate', [1.0, 0.5])
def test_resume_with_more_iterations_follows_the_longer_schedule(cfg, rate, paramwise_cfg):
    cfg.optim_wrapper.paramwise_cfg = paramwise_cfg
    record_rates(cfg)
    cfg.resume, cfg.train_cfg.max_iters, cfg.optim_wrapper.optimizer.lr = True, 8, rate
    expected = [rate * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(4, 8)]
    assert record_rates(cfg) == pytest.approx(expected)


def test_resume_with_more_epochs_follows_the_longer_schedule(cfg):
    cfg.train_dataloader.sampler = dict(type='DefaultSampler')
    cfg.train_cfg, cfg.param_scheduler[0].by_epoch = dict(by_epoch=True, max_epochs=2), True
    cfg.default_hooks.checkpoint.update(by_epoch=True, interval=1)
    record_rates(cfg)
    cfg.resume, cfg.train_cfg.max_epochs = True, 4
    assert record_rates(cfg) == pytest.approx([0.5, (1 + math.cos(0.75 * math.pi)) / 2])


def test_schedule_that_reaches_zero_early_raises(cfg):
    cfg.param_scheduler[0].end = 2
    with pytest.raises(InputError, match='rate of 0 at end=2, before train_cfg.max_iters=4'):
        Runner.for_training(cfg)


@pytest.mark.parametrize(
    'base, accumulation, process_count, expected',
    [(dict(base_batch_size=4), 1, 1, 0.25), (dict(base_batch_size=4), 2, 2, 1), ({}, 2, 3, 3)],
)
def test_auto_scale_lr_follows_the_total_batch(cfg, base, accumulation, process_count, expected):
    cfg.auto_scale_lr = dict(enable=True, **base)
    cfg.optim_wrapper.accumulative_counts = accumulation
    runner = Runner.for_training(cfg)
    runner._world_size = process_count
    optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.scale_lr(optim_wrapper, runner.auto_scale_lr)
    assert optim_wrapper.get_lr() == dict(lr=[expected])


def test_each_rank_draws_its_own_random_numbers(cfg):
    def draw_numbers(rank):
        runner = Runner.for_training(cfg)
        runner._rank = rank
        runner.load_or_resume()
        return np.random.rand(), float(torch.rand(()))

    draws = [draw_numbers(rank) for rank in range(3)]
    assert [len(set(column)) for column in zip(*draws)] == [3, 3]
    assert draw_numbers(2) == draws[2]


def test_sync_bn_converts_on_gpus_and_raises_on_cpus(monkeypatch):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(2))
    with pytest.raises(InputError, match='needs GPUs'):
        launch.prepare_model(model, 'torch', is_distributed=True)
    monkeypatch.setattr(launch, 'get_default_device', lambda: torch.device('cuda'))
    monkeypatch.setattr(model, 'to', lambda device: model)
    [layer] = launch.prepare_model(model, 'torch', is_distributed=True)
    assert isinstance(layer, torch.nn.SyncBatchNorm)


@pytest.mark.parametrize('key', ['train_cfg.max_iter', 'optim_wrapper.lr', 'randomness.sed'])
def test_unknown_constructor_argument_raises_input_error(cfg, key):
    cfg.merge_from_dict({key: 1})
    with pytest.raises(InputError, match=f'cannot be built.*{key.partition(".")[2]}'):
        record_rates(cfg)


@pytest.mark.parametrize('novel_name', ['riding', 'rides'])
def test_load_from_trained_on_novel_predicate_raises(cfg, tmp_path, novel_name):
    cfg.load_from = train_checkpoint(cfg, 'first')
    cfg.train_dataloader.dataset = write_dataset(tmp_path / 'second', ['near'])
    first, second = cfg.load_from, train_checkpoint(cfg, 'second')
    dataset = write_dataset(tmp_path / 'third', ['on', novel_name, 'feeding'])
    for cfg.load_from in (first, second):
        cfg.train_dataloader.dataset = dict(dataset, novel_predicates=[novel_name])
        with pytest.raises(InputError, match=f"trained on 1 predicates .* '{novel_name}'"):
            Runner.for_training(cfg)
        cfg.train_dataloader.dataset.novel_predicates = ['feeding']
        assert len(record_rates(cfg)) == 4


def test_load_from_allows_novel_inflection_of_base_predicate(cfg, tmp_path):
    dataset = write_dataset(tmp_path / 'vg', ['wearing', 'wears'])
    cfg.train_dataloader.dataset = dict(dataset, novel_predicates=['wears'])
    cfg.load_from = train_checkpoint(cfg, 'first')
    assert len(record_rates(cfg)) == 4


def test_missing_load_from_names_converter_and_detector_config(cfg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = Config.fromfile(configs_dir() / 'rahp' / 'pe_net_vg.py')
    cfg.update(load_from=table.load_from, load_from_hint=table.load_from_hint)
    with pytest.raises(InputError, match='tang_faster_rcnn.py.*detectors/faster_rcnn_vg.py'):
        Runner.for_training(cfg)


def test_load_from_without_required_frozen_weights_raises(host_cfg, tmp_path):
    weights = read_checkpoint(train_checkpoint(host_cfg, 'source'))['state_dict']

    def train_from(*module_names):
        host_cfg.load_from = str(tmp_path / 'detector.pth')
        prefixes = tuple(f'detector.{name}' for name in module_names)
        torch.save({k: w for k, w in weights.items() if k.startswith(prefixes)}, host_cfg.load_from)
        return read_checkpoint(train_checkpoint(host_cfg, 'next'))['state_dict']

    host_cfg.randomness.seed = 1
    # The backbone comes from load_from, so this model is never downloaded.
    host_cfg.model.backbone_weights = 'no-such/backbone'
    key = 'detector.neck.lateral_convs.0.conv.weight'
    assert train_from('backbone', 'neck')[key].equal(weights[key])
    with pytest.raises(InputError, match='lacks 16 of .* such as detector.neck'):
        train_from('backbone')
    host_cfg.model.task = 'sgcls'
    with pytest.raises(InputError, match='such as detector.roi_head'):
        train_from('backbone', 'neck')
    host_cfg.allow_random_frozen_weights = True
    assert not train_from('backbone')[key].equal(weights[key])


def test_relation_nms_changes_only_the_constrained_recall(host_cfg):
    checkpoint = train_checkpoint(host_cfg, 'source')
    dataset = dict(host_cfg.train_dataloader.dataset, test_mode=True)
    host_cfg.update(
        test_dataloader=dict(sampler=dict(type='DefaultSampler'), dataset=dataset),
        test_evaluator=dict(type='SceneGraphMetric'),
        test_cfg={},
    )
    recalls = []
    for host_cfg.model.relation_nms_iou in (None, 0.6):
        runner = Runner.for_testing(host_cfg, checkpoint)
        linear = runner.model.classifier.linear
        linear.weight.data.zero_()
        linear.bias.data = torch.tensor([2.0, 1, 0])
        metrics = runner.test()
        recalls.append((metrics['R@50'], metrics['ngR@50']))
    assert recalls == [(50, 100), (100, 100)]


@pytest.mark.parametrize(
    'variables, expected',
    [
        (dict(GPUS='1'), '--ntasks=1 --ntasks-per-node=1 --gres=gpu:1'),
        (dict(GPUS='8'), '--ntasks=8 --ntasks-per-node=4 --gres=gpu:4'),
        (dict(GPUS='6'), 'GPUS=6 is not a multiple of GPUS_PER_NODE=4'),
    ],
)
def test_slurm_reserves_only_the_gpus_that_it_uses(tmp_path, variables, expected):
    (tmp_path / 'srun').write_text('#!/usr/bin/env bash\necho "$@"\n')
    (tmp_path / 'srun').chmod(0o755)
    environment = dict(variables, PATH=f'{tmp_path}{os.pathsep}{os.environ["PATH"]}')
    script = configs_dir().parent / 'tools' / 'slurm_train.sh'
    command = ['bash', script, 'partition', 'job', 'config.py', 'work']
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr
