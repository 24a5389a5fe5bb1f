"""The --predictions and --show-dir options of tools/test.py, and the visualizer's backends."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmrahp.evaluation.files import Protocol, evaluate_files

ROOT = Path(__file__).parents[2]
OUTPUT_OPTIONS = ('--out', 'metrics.json', '--predictions', 'out/p.jsonl', '--show-dir', 'show')
STEMS = ['astronaut', 'cameraman', 'cat', 'coffee', 'motorcycle', 'officer']


def assert_outputs_match_run(ground_truth, stems):
    protocol = Protocol(predicates=ground_truth.parent / 'predicates.txt')
    metrics = json.loads(Path('metrics.json').read_text())
    assert 0 < metrics['R@50'] < 100
    assert evaluate_files(ground_truth, 'out/p.jsonl', protocol).metrics == pytest.approx(metrics)
    lines = Path('out/p.jsonl').read_text().splitlines()
    assert [Path(json.loads(line)['image']).stem for line in lines] == stems
    assert sorted(os.listdir('show')) == [f'{i:06d}_{stem}.jpg' for i, stem in enumerate(stems)]


@pytest.mark.parametrize('constrained', [False, True])
def test_test_tool_predictions_score_like_the_run(config, run_tool, sample_dataset, constrained):
    run_tool('test.py', config, *OUTPUT_OPTIONS, '--cfg-options', f'model.{constrained=}')
    assert_outputs_match_run(sample_dataset / 'val.jsonl', STEMS)


def test_test_tool_two_ranks_with_padding_write_each_image_once(config, sample_dataset):
    root = Path(shutil.copytree(sample_dataset, config.parent / 'data'))
    lines = (root / 'val.jsonl').read_text().splitlines(keepends=True)
    (root / 'val.jsonl').write_text(''.join(lines[:5]))
    launcher = ['-m', 'torch.distributed.run', '--standalone', '--local-addr=127.0.0.1']
    command = [sys.executable, *launcher, '--nproc-per-node=2', ROOT / 'tools/test.py', config]
    options = [
        '--launcher',
        'pytorch',
        '--cfg-options',
        f'test_dataloader.dataset.data_root={root}',
    ]
    environment = os.environ | {'PYTHONPATH': str(ROOT), 'CUDA_VISIBLE_DEVICES': ''}
    subprocess.run([*command, *OUTPUT_OPTIONS, *options], env=environment, check=True, timeout=600)
    assert_outputs_match_run(root / 'val.jsonl', STEMS[:5])


def test_test_tool_modified_visualization_requires_overwrite(config, run_tool):
    arguments = config, '--show-dir', 'show', '--cfg-options', 'test_dataloader.dataset.indices=1'
    path = Path('show/000000_astronaut.jpg')
    path.parent.mkdir()
    path.write_text('user data')
    assert 'add --overwrite' in run_tool('test.py', *arguments, fails=True)
    assert path.read_text() == 'user data'
    run_tool('test.py', *arguments, '--overwrite')
    assert Image.open(path).format == 'JPEG'


def test_test_tool_predictions_path_of_ground_truth_is_rejected(config, run_tool, sample_dataset):
    root = Path(shutil.copytree(sample_dataset, config.parent / 'data'))
    arguments = '--predictions', root / 'val.jsonl', '--overwrite', '--cfg-options'
    override = f'test_dataloader.dataset.data_root={root}'
    assert 'is the input' in run_tool('test.py', config, *arguments, override, fails=True)


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        (['--predictions', 'p.csv'], 'must end in .jsonl'),
        (['--predictions', '-'], 'must be a file'),
        (['--predictions', 'same', '--out', './same'], 'must be different files'),
        (['--show-dir', 'image.png'], 'this output is a directory'),
    ],
)
def test_test_tool_invalid_output_prints_one_line_error(config, run_tool, options, expected):
    assert expected in run_tool('test.py', config, *options, fails=True)


def test_train_tool_tensorboard_backend_receives_scalars_and_images(config, run_tool):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    backends = "[dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')]"
    config.write_text(f'{config.read_text()}visualizer = dict(vis_backends={backends})\n')
    hook = 'default_hooks.visualization'
    overrides = 'model.trainable=True', f'{hook}.draw=True', f'{hook}.interval=4'
    run_tool('train.py', config, '--work-dir', 'run', '--cfg-options', *overrides)

    [directory] = Path('run').glob('*/vis_data')
    events = EventAccumulator(str(directory)).Reload()
    records = list(map(json.loads, (directory / 'scalars.json').read_text().splitlines()))
    losses = [record['loss'] for record in records if 'loss' in record]
    assert len(losses) == 4
    assert [event.value for event in events.Scalars('loss')] == pytest.approx(losses)
    assert events.Scalars('R@50')[0].value == pytest.approx(records[-1]['R@50'])
    assert events.Tags()['images'] == ['val_000000_astronaut', 'val_000004_motorcycle']
    assert np.asarray(Image.open(directory / 'vis_image/val_000000_astronaut_4.png')).std() > 20

    row = run_tool('analysis_tools/analyze_logs.py', 'cal_train_time', 'run').splitlines()[-1]
    expected = np.mean([record['time'] for record in records[1:4]])
    assert float(row.split('|')[2]) == pytest.approx(expected, abs=1e-4)
