"""tools/train.py and test.py, run as subprocesses on the sample dataset."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
CONFIG = f"""
_base_ = '{ROOT}/configs/rahp/owlvit_vrd.py'
custom_imports = dict(imports=['custom_losses'])
dataset = dict(
    _delete_=True,
    type='JsonLinesDataset',
    data_root='DATA_ROOT',
    ann_file='train.jsonl',
    indices=5,
    pipeline=[dict(type='LoadPhoto'), dict(type='PackSceneGraph')],
)
train_dataloader = dict(batch_size=2, dataset=dataset)
test_dataloader = dict(dataset=dict(dataset, test_mode=True))
del dataset
val_dataloader = val_evaluator = val_cfg = None
model = dict(
    task='predcls',
    paraphrases=None,
    box_jitter=0,
    relation_head=dict(width=64, layers=1, dropout=0, name_noise=0),
    classifier=dict(_delete_=True, type='LinearClassifier', loss=dict(type='DoubledLoss')),
)
auto_scale_lr = None
optim_wrapper = dict(optimizer=dict(lr=0.02, weight_decay=0))
train_cfg = dict(max_iters=100)
default_hooks = dict(checkpoint=dict(interval=10))
"""
CUSTOM_LOSSES = """
from mmrahp.models.losses import CrossEntropyLoss
from mmrahp.registry import LOSSES


@LOSSES.register_module()
class DoubledLoss(CrossEntropyLoss):
    def forward(self, *args):
        return 2 * super().forward(*args)
"""


class ToolRunner:
    def __init__(self, directory, data_directory):
        self.directory = directory
        (directory / 'config.py').write_text(CONFIG.replace('DATA_ROOT', str(data_directory)))
        (directory / 'custom_losses.py').write_text(CUSTOM_LOSSES)
        with socket.socket() as probe:
            probe.bind(('127.0.0.1', 0))
            port = str(probe.getsockname()[1])
        search_path = os.pathsep.join([str(directory), str(ROOT)])
        variables = dict(PYTHON=sys.executable, PYTHONPATH=search_path)
        self.env = {**os.environ, **variables, 'PORT': port, 'CUDA_VISIBLE_DEVICES': ''}

    def start(self, script, *args, **env):
        command = ['bash' if script.endswith('.sh') else sys.executable, ROOT / 'tools' / script]
        return subprocess.Popen(
            [*command, *map(str, args)],
            cwd=self.directory,
            env={**self.env, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, script, *args, status=0, **env):
        process = self.start(script, *args, **env)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == status, output[-3000:]
        return output

    def read_metrics(self, name):
        return json.loads((self.directory / name).read_text())


@pytest.fixture(scope='module')
def tools(tmp_path_factory, sample_dataset):
    return ToolRunner(tmp_path_factory.mktemp('tools'), sample_dataset)


@pytest.fixture(scope='module')
def checkpoint(tools):
    """Trained by two nodes of one process each, in mixed precision."""
    arguments = 'dist_train.sh', 'config.py', 1, '--work-dir', 'two', '--amp'
    second = tools.start(*arguments, NNODES='2', NODE_RANK='1')
    try:
        tools.run(*arguments, NNODES='2', NODE_RANK='0')
        output = second.communicate(timeout=120)[0]
    finally:
        second.terminate()
    assert second.returncode == 0, output[-3000:]
    return Path((tools.directory / 'two' / 'last_checkpoint').read_text())


@pytest.fixture(scope='module')
def metrics(tools, checkpoint):
    assert 'R@50: ' in tools.run('test.py', 'config.py', checkpoint, '--out', 'one.json')
    return tools.read_metrics('one.json')


def test_train_with_custom_component_overfits(metrics):
    assert metrics['R@50'] > 50


def test_dist_test_with_two_processes_equals_one_process(tools, checkpoint, metrics):
    tools.run('dist_test.sh', 'config.py', checkpoint, 2, '--out', 'two.json')
    assert tools.read_metrics('two.json') == metrics


def test_slurm_test_passes_rank_to_each_task(tools, checkpoint, metrics):
    stubs = {
        'scontrol': 'echo 127.0.0.1',
        'srun': 'while [[ $1 == --* ]]; do shift; done\n'
        'SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 SLURM_NODELIST=node exec "$@"',
    }
    for name, script in stubs.items():
        (tools.directory / name).write_text(f'#!/usr/bin/env bash\n{script}\n')
        (tools.directory / name).chmod(0o755)
    path = f'{tools.directory}{os.pathsep}{os.environ["PATH"]}'
    arguments = 'gpu', 'job', 'config.py', checkpoint, '--out', 'slurm.json'
    assert 'Distributed launcher: slurm' in tools.run('slurm_test.sh', *arguments, PATH=path)
    assert tools.read_metrics('slurm.json') == metrics


def test_checkpoint_has_plain_values_and_only_head_weights(checkpoint, sample_dataset):
    saved = torch.load(checkpoint, weights_only=True)
    assert saved['format_version'] == 3 and saved['config']['model']['type'] == 'OwlViTGenerator'
    predicates = (sample_dataset / 'predicates.txt').read_text().splitlines()
    assert saved['vocabulary']['predicates'] == predicates
    assert sum(weight.numel() for weight in saved['state_dict'].values()) < 1e6


def test_incompatible_weights_give_error_without_traceback(tools, checkpoint):
    options = '--cfg-options', 'model.relation_head.layers=2'
    output = tools.run('test.py', 'config.py', checkpoint, *options, status=2)
    assert 'the weights do not match the config' in output and 'Traceback' not in output


def test_killed_run_resumes_from_moved_directory(tools, checkpoint):
    process = tools.start('train.py', 'config.py', '--work-dir', 'killed')
    marker = tools.directory / 'killed' / 'last_checkpoint'
    while process.poll() is None and not (marker.exists() and marker.stat().st_size):
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    stopped_at = int(Path(marker.read_text()).stem.removeprefix('iter_'))
    marker.parent.rename(tools.directory / 'moved')

    output = tools.run('train.py', 'config.py', '--work-dir', 'moved', '--resume')
    assert f'resumed epoch: 0, iter: {stopped_at}' in output and stopped_at < 100
    resumed, uninterrupted = (
        torch.load(tools.directory / 'moved' / 'iter_100.pth'),
        torch.load(checkpoint),
    )
    assert resumed['optimizer']['state'][0]['step'] == 100
    assert resumed['param_schedulers'] == uninterrupted['param_schedulers']
