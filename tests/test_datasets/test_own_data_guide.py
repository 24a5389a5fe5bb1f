"""Runs the commands of docs/own-data.md on the sample images, with fewer iterations."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from mmengine.config import Config

from mmrahp.cli import main
from mmrahp.evaluation.files import evaluate_files
from mmrahp.structures.jsonl import read_graphs
from mmrahp.structures.names import read_names

ROOT = Path(__file__).resolve().parents[2]
GUIDE = (ROOT / 'docs/own-data.md').read_text()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv('MMRAHP_DATA', raising=False)
    for name in ('configs', 'tools'):
        Path(name).symlink_to(ROOT / name)


def test_guide_commands_with_sample_dataset_train_and_evaluate(sample_dataset, monkeypatch, capsys):
    shutil.copytree(sample_dataset, 'data/own')
    commands = ''.join(re.findall(r'```bash\n(.*?)```', GUIDE, re.DOTALL))
    commands = commands.replace('iter_200.pth', 'iter_60.pth')
    for program, *arguments in map(shlex.split, commands.splitlines()):
        if program == 'mmrahp':
            assert main(arguments) == 0
        else:
            monkeypatch.setattr(
                sys, 'argv', [*arguments, '--cfg-options', 'train_cfg.max_iters=60']
            )
            runpy.run_path(arguments[0], run_name='__main__')
    assert 'PredCls, in percent, on 6 ' in capsys.readouterr().out
    visualization_directory = re.search(r'mmrahp predict .* --draw (\S+)', commands)[1]
    assert len(list(Path(visualization_directory).iterdir())) == 6
    pred_triplets = {t for graph in read_graphs('work_dirs/graphs.jsonl') for t in graph.triplets()}
    objects, predicates = (read_names(f'data/own/{n}.txt') for n in ('objects', 'predicates'))
    assert ('person', 'wearing', 'jacket') in pred_triplets
    assert {name for triplet in pred_triplets for name in triplet} <= {*objects, *predicates}

    # This checks the pipeline, not accuracy: the validation images are the training images.
    assert evaluate_files('data/own/val.jsonl', 'work_dirs/val.jsonl').metrics['R@100'] > 60

    log = next(Path('work_dirs/own').glob('*/*.log')).read_text()
    losses = [float(value) for value in re.findall(r' loss: ([\d.]+)', log)]
    assert losses[-1] < losses[0]

    # The Runner's validation and `evaluate` on the output of `predict` must agree.
    image_paths = [graph.image for graph in read_graphs('data/own/val.jsonl')]
    options = ['--model', 'work_dirs/own/iter_60.pth', '--top', '100', '--out', 'predictions.jsonl']
    assert main(['predict', *image_paths, *options]) == 0
    recall = evaluate_files('data/own/val.jsonl', 'predictions.jsonl').metrics['R@50']
    assert f' R@50: {recall:.4f}' in log


def test_guide_config_with_base_file_inherits_datasets():
    Path('custom.py').write_text(re.search(r'```python\n(.*?)```', GUIDE, re.DOTALL)[1])
    config = Config.fromfile('custom.py')
    dataset = config.test_dataloader.dataset
    assert (dataset.ann_file, dataset.novel_predicates) == ('val.jsonl', ['ride'])
    assert config.train_dataloader.dataset.ann_file == 'train.jsonl'
