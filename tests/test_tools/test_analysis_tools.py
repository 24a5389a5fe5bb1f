import csv
import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from mmrahp.encoders.int8 import has_int8
from mmrahp.encoders.precision import frozen_linear
from mmrahp.engine.flops import count_flops

TOOLS = Path(__file__).parents[2] / 'tools/analysis_tools'


def write_log(path, losses):
    path.parent.mkdir(parents=True)
    records = [dict(loss=loss, time=loss / 10, step=step) for step, loss in losses.items()]
    path.write_text(''.join(json.dumps(record) + '\n' for record in records))


def test_print_config_output_loads_with_bases_and_overrides(config, run_tool):
    script, override = 'analysis_tools/print_config.py', 'train_cfg.max_iters=7'
    text = run_tool(script, config, '--cfg-options', override)
    run_tool(script, config, '--out', 'merged.py', '--cfg-options', override)
    merged = Config.fromfile('merged.py')
    assert (merged.train_cfg.max_iters, merged.default_scope) == (7, 'mmrahp')
    assert Path('merged.py').read_text() == text
    assert 'is the input' in run_tool(script, config, '--out', config, '--overwrite', fails=True)


def test_analyze_logs_resumed_run_replaces_overlapping_steps(tmp_path, run_tool):
    write_log(tmp_path / '1/vis_data/scalars.json', {10: 9, 20: 8, 30: 7, 35: 7})
    write_log(tmp_path / '2/vis_data/scalars.json', {30: 6, 40: 4})
    read_log = runpy.run_path(str(TOOLS / 'analyze_logs.py'))['read_log']
    assert read_log(tmp_path)['loss'] == {10: 9, 20: 8, 30: 6, 40: 4}

    run = partial(run_tool, 'analysis_tools/analyze_logs.py')
    assert '| 0.6000 | 0.1633 | 0.4000 | 0.8000 |' in run('cal_train_time', tmp_path)
    run('plot_curve', tmp_path, '--legend', 'baseline', '--out', tmp_path / 'loss.svg')
    assert 'baseline' in (tmp_path / 'loss.svg').read_text()


@pytest.mark.parametrize(
    ('arguments', 'expected'),
    [
        (['run', '--keys', 'R@50'], "has no 'R@50'; its keys are: loss, time"),
        (['run', '--legend', 'a', 'b'], '2 labels for 1 logs'),
        (['run/1/vis_data/..', 'missing.json'], 'missing.json: No such file'),
        (['.'], 'contains no TIMESTAMP/vis_data/scalars.json'),
        (['text.log'], 'line 1: expected a JSON object'),
    ],
)
def test_analyze_logs_invalid_input_prints_one_line_error(config, run_tool, arguments, expected):
    write_log(Path('run/1/vis_data/scalars.json'), {1: 1})
    Path('text.log').write_text('INFO - loss: 1')
    script = 'analysis_tools/analyze_logs.py'
    assert expected in run_tool(script, 'plot_curve', *arguments, '--out', 'a.png', fails=True)


def test_browse_dataset_flip_in_pipeline_flips_image_and_boxes(config, run_tool):
    def draw_first_image(prob):
        override = f'train_dataloader.dataset.pipeline.1.{prob=}'
        options = '--output-dir', 'out', '--max-images', 2, '--cfg-options', override
        paths = run_tool('analysis_tools/browse_dataset.py', config, *options).split()
        assert paths == ['out/000000_astronaut.jpg', 'out/000003_coffee.jpg']
        return np.asarray(Image.open(paths[0]), float)[44:724]

    original, flipped = draw_first_image(0), draw_first_image(1)
    # Only the text of the tags differs after flipping back.
    assert np.abs(original[:, ::-1] - flipped).mean() < 0.2 * np.abs(original - flipped).mean()


def test_confusion_matrix_known_errors_fill_expected_cells(config, run_tool, sample_dataset):
    graphs = list(map(json.loads, (sample_dataset / 'val.jsonl').read_text().splitlines()))
    astronaut = graphs[0]
    wearing, has, behind, near = astronaut['relations']
    # The graph constraint drops the second predicate of a pair. The helmet's box is wrong.
    astronaut['relations'] = [wearing, has | {'predicate': 'with'}, has, behind, near]
    astronaut['objects'][2]['box'] = [0, 0, 9, 9]
    Path('p.jsonl').write_text(json.dumps(astronaut))
    run_tool('analysis_tools/confusion_matrix.py', config, 'p.jsonl', 'out')
    with open('out/confusion_matrix.csv') as file:
        rows = {row.pop('ground truth'): row for row in csv.DictReader(file)}
    cells = {(gt, p): int(n) for gt, row in rows.items() for p, n in row.items() if n != '0'}
    assert {key: count for key, count in cells.items() if key[1] != '(unmatched)'} == {
        ('wearing', 'wearing'): 1,
        ('has', 'with'): 1,
        ('behind', 'behind'): 1,
    }
    assert (cells['near', '(unmatched)'], sum(cells.values())) == (2, 23)
    assert Image.open('out/confusion_matrix.png').format == 'PNG'

    Path('p.jsonl').write_text(json.dumps(astronaut | {'image': 'other.jpg'}))
    message = run_tool('analysis_tools/confusion_matrix.py', config, 'p.jsonl', 'out', fails=True)
    assert 'no prediction matches' in message


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.int8])
def test_count_flops_packed_linear_counts_its_product(dtype):
    if dtype == torch.int8 and not has_int8():
        pytest.skip('needs AVX2')
    layer = frozen_linear(torch.randn(64, 32), torch.zeros(64), dtype)
    counts = count_flops(partial(layer, torch.randn(2, 5, 32)))
    assert sum(counts.values()) == 2 * 10 * 32 * 64


def test_count_flops_transformer_layer_counts_attention_and_projections():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    counts = count_flops(partial(layer.requires_grad_(False), torch.randn(1, 10, 16)))
    assert sum(counts.values()) == 2 * 10 * 16 * (4 * 16 + 2 * 32 + 2 * 10)
    assert torch.backends.mha.get_fastpath_enabled()


def test_get_flops_cached_frozen_network_is_counted(config, run_tool, monkeypatch):
    counts = []

    def record_flops(function):
        counts.append(count_flops(function))
        return {name: count * 10**6 for name, count in counts[-1].items()}

    monkeypatch.setattr('mmrahp.engine.flops.count_flops', record_flops)
    options = '--num-images', 2, '--cfg-options', 'model.trainable=True'
    output = run_tool('analysis_tools/get_flops.py', config, *options)
    assert [sum(count.values()) for count in counts] == [2 * 10 * (8 * 16 + 16 * 4)] * 2
    assert '| total | 3.840 |' in output and '68 (68 trainable)' in output


def test_browse_dataset_wrapper_without_images_runs_in_new_process(config):
    dataset = "dict(type='ConcatDataset', datasets=[dict(dataset, pipeline=[pack])] * 2)"
    text = config.read_text().replace('custom_imports = ', 'unused = ')
    config.write_text(f"{text}train_dataloader['dataset'] = {dataset}\n")
    options = ['--output-dir', 'out', '--max-images', '2']
    command = [sys.executable, TOOLS / 'browse_dataset.py', config, *options]
    paths = subprocess.check_output(command, text=True).split()
    assert paths == ['out/000000_astronaut.jpg', 'out/000006_astronaut.jpg']
