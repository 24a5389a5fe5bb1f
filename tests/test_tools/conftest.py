import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CONFIG = """
_base_ = '{root}/configs/_base_/default_runtime.py'
custom_imports = dict(imports=['tests.test_tools.toy_model'])
model = dict(type='ToyModel', trainable=False, constrained=False, cache_features=True)
dataset = dict(type='JsonLinesDataset', data_root='{data_root}', ann_file='val.jsonl')
load, pack = dict(type='LoadPhoto'), dict(type='PackSceneGraph')
resize = dict(type='Resize', short_side=64)
train_dataloader = dict(
    batch_size=2,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(dataset, pipeline=[load, dict(type='RandomFlip', prob=1), pack]),
)
val_dataloader = test_dataloader = dict(
    batch_size=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(dataset, pipeline=[load, resize, pack], test_mode=True),
)
val_evaluator = test_evaluator = dict(type='SceneGraphMetric')
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01))
train_cfg = dict(type='IterBasedTrainLoop', max_iters=4, val_interval=4)
val_cfg, test_cfg = dict(), dict()
default_hooks = dict(logger=dict(interval=1))
"""


@pytest.fixture
def config(tmp_path, sample_dataset, monkeypatch):
    """A config of ``ToyModel`` on the sample dataset, in the current directory."""
    monkeypatch.chdir(tmp_path)
    # MMEngine reuses a visualizer whose config name and start second are the same.
    path = tmp_path / f'{tmp_path.name}.py'
    path.write_text(CONFIG.format(root=ROOT, data_root=sample_dataset))
    return path


@pytest.fixture
def run_tool(monkeypatch, capsys):
    """Run a script of tools/ in this process. Returns its stdout, or its error message."""

    def run(script, *args, fails=False):
        monkeypatch.setattr(sys, 'argv', [script, *map(str, args)])
        capsys.readouterr()
        if not fails:
            runpy.run_path(str(ROOT / 'tools' / script), run_name='__main__')
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match='2'):
            runpy.run_path(str(ROOT / 'tools' / script), run_name='__main__')
        message = capsys.readouterr().err.splitlines()[-1]
        assert message.startswith(f'{Path(script).name}: error: ')
        return message

    return run
