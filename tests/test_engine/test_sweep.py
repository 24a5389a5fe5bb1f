"""tools/sweep.py and the experiment driver."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.config import Config
from PIL import Image

from mmrahp.engine.experiment import ExperimentDriver

SWEEP_SCRIPT = Path(__file__).parents[2] / 'tools/sweep.py'
# Each iteration adds `step` to the weight, which is also the metric.
COMPONENTS = """
import os

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel

from mmrahp.registry import DATASETS, METRICS, MODELS


@MODELS.register_module()
class CounterModel(BaseModel):
    def __init__(self, step):
        super().__init__()
        self.step, self.weight = step, torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs, mode):
        if mode == 'predict':
            return [dict(weight=self.weight.item())]
        if self.weight.item() == float(os.environ.get('FAIL_AT_WEIGHT', 'nan')):
            raise KeyboardInterrupt
        print(f'weight={self.weight.item():g}')
        return dict(loss=-self.step * self.weight)


@DATASETS.register_module()
class OneSampleDataset(torch.utils.data.Subset):
    def __init__(self):
        super().__init__([dict(inputs=0)], [0])


@METRICS.register_module()
class WeightMetric(BaseMetric):
    default_prefix = ''

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return results[0]
"""
CONFIG = """
default_scope = 'mmrahp'
model = dict(type='CounterModel', step=1)
train_dataloader = test_dataloader = dict(
    dataset=dict(type='OneSampleDataset'),
    sampler=dict(type='DefaultSampler'),
    collate_fn=dict(type='default_collate'),
)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=1))
train_cfg = dict(by_epoch=False, max_iters=3)
test_cfg = dict()
test_evaluator = dict(type='WeightMetric')
default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1))
sweep = dict(key='model.step', values=[10], labels=['large'])
"""


def test_sweep_after_interruption_resumes_and_then_skips_finished_runs(tmp_path, monkeypatch):
    (tmp_path / 'counter.py').write_text(COMPONENTS)
    (tmp_path / 'config.py').write_text(CONFIG)
    monkeypatch.setenv('PYTHONPATH', str(tmp_path), prepend=':')

    def run_sweep():
        command = [sys.executable, SWEEP_SCRIPT, 'config.py', '--import', 'counter']
        command += ['--work-dir', 'work', '--metrics', 'weight']
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    def get_logged_weights(process):
        return [int(line[7:]) for line in process.stderr.splitlines() if line[:7] == 'weight=']

    monkeypatch.setenv('FAIL_AT_WEIGHT', '20')
    interrupted = run_sweep()
    assert get_logged_weights(interrupted) == [0, 10], interrupted.stderr
    assert interrupted.returncode == 2 and 'train.py failed on work/run0.py' in interrupted.stderr

    monkeypatch.delenv('FAIL_AT_WEIGHT')
    resumed = run_sweep()
    assert get_logged_weights(resumed) == [20]
    assert resumed.stdout.splitlines()[2:] == ['| large | 30.00 |']
    results = json.loads((tmp_path / 'work/results.json').read_text())
    assert results == dict(large=dict(weight=30))
    assert Image.open(tmp_path / 'work/results.png').size == (1050, 600)

    repeated = run_sweep()
    assert (repeated.stdout, repeated.stderr) == (resumed.stdout, '')


@pytest.fixture
def run_finished_sweep(tmp_path, monkeypatch):
    """Runs a sweep on a work directory with three finished seeds, in the layout of version 0.1."""
    config = tmp_path / 'sweep.py'
    config.write_text("rate = 1\nsweep = dict(key='rate', values=[2], seeds=[0, 5, 7])")
    for seed, recall in {0: 10, 5: 20, 7: 30}.items():
        directory = tmp_path / f'run0_seed{seed}'
        directory.mkdir()
        (directory / 'metrics.json').write_text(json.dumps({'R@100': recall}))
        run_cfg = dict(rate=2, launcher='none', work_dir=str(directory), randomness={'seed': seed})
        directory.with_suffix('.py').write_text(Config(run_cfg).pretty_text)

    def run_sweep(*options):
        arguments = ['sweep.py', str(config), '--work-dir', str(tmp_path), *options]
        monkeypatch.setattr(sys, 'argv', arguments)
        runpy.run_path(str(SWEEP_SCRIPT), run_name='__main__')

    return run_sweep


def test_sweep_with_finished_seeds_reports_mean_and_std(run_finished_sweep, capsys):
    run_finished_sweep()
    assert capsys.readouterr().out.splitlines()[2] == '| 2 | 20.00 ± 10.00 |'


def test_expand_sweep_with_two_values_builds_one_config_for_each():
    cfg = Config(dict(rate=1, work_dir='work', sweep=dict(key='rate', values=[2, 3])))
    configs = runpy.run_path(str(SWEEP_SCRIPT))['expand_sweep'](cfg)
    assert {label: run_cfg.to_dict() for label, [run_cfg] in configs.items()} == {
        '2': dict(rate=2, work_dir='work/run0'),
        '3': dict(rate=3, work_dir='work/run1'),
    }


def test_sweep_with_changed_visualization_skips_finished_runs(run_finished_sweep, capsys):
    run_finished_sweep('--cfg-options', 'visualizer.name=new', 'default_hooks.visualization.draw=1')
    assert '20.00 ± 10.00' in capsys.readouterr().out


def test_sweep_with_changed_config_needs_use_stored_configs(run_finished_sweep, tmp_path, capsys):
    (tmp_path / 'run0_seed0/iter_1.pth').touch()
    with pytest.raises(SystemExit, match='2'):
        run_finished_sweep('--cfg-options', 'log_level=DEBUG')
    assert 'run0_seed0 has checkpoints of another config' in capsys.readouterr().err
    run_finished_sweep('--cfg-options', 'log_level=DEBUG', '--use-stored-configs')
    assert '20.00 ± 10.00' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('train_cfg', 'filename', 'expected_trainings'),
    [
        (dict(max_iters=3), 'iter_3.pth', 1),
        (dict(max_epochs=3), 'epoch_3.pth', 1),
        (dict(max_iters=3), 'custom_3.pth', 2),
    ],
)
def test_driver_with_two_metrics_files_tests_the_final_checkpoint_once_for_each(
    tmp_path, train_cfg, filename, expected_trainings
):
    calls = []

    class RecordingDriver(ExperimentDriver):
        def run_training(self, cfg):
            calls.append('train')
            (tmp_path / filename).touch()
            (tmp_path / 'last_checkpoint').write_text(filename)

        def run_test(self, cfg, checkpoint):
            calls.append('test')
            return dict(checkpoint=checkpoint.name)

    cfg = Config(dict(work_dir=str(tmp_path), train_cfg=train_cfg))
    for name in ('base', 'new', 'base'):
        result = RecordingDriver().test(cfg, tmp_path / f'{name}.json', subset=name)
        assert result == dict(subset=name, checkpoint=filename)
    assert (calls.count('train'), calls.count('test')) == (expected_trainings, 2)
