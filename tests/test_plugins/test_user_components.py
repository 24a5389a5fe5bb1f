"""A new encoder and a new host are one module and one config, with no change to the package."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
CONFIG = """
_base_ = {base!r}
custom_imports = dict(imports=['user_components'])
model = dict(
    _delete_=True,
    type='TwoStageGenerator',
    vocabulary=None,
    encoder=dict(type='HashEncoder'),
    detector=dict(type='ColorDetector'),
    relation_head=dict(type='OffsetHead'),
    classifier=dict(
        type='RAHPClassifier',
        bank=dict(type='EmbeddedPromptBank', super_entities=dict(color=['red', 'green'])),
        distillation=dict(type='DistillationLoss', loss_weight=0.1, target='union'),
    ),
)
load_from = None
optim_wrapper = dict(_delete_=True, optimizer=dict(type='AdamW', lr=1e-2))
pipeline = [dict(type='LoadPhoto'), dict(type='PackSceneGraph')]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
train_cfg = dict(max_iters=80)
"""


def write_image(path, red_y, green_y):
    """Draw two squares, and return their graph."""
    image = Image.new('RGB', (64, 64))
    objects = [dict(label='red', box=[4, red_y, 20, red_y + 16])]
    objects.append(dict(label='green', box=[40, green_y, 56, green_y + 16]))
    for item, color in zip(objects, [(255, 0, 0), (0, 255, 0)]):
        image.paste(color, item['box'])
    image.save(path)
    upper, lower = (0, 1) if red_y < green_y else (1, 0)
    relations = [dict(subject=upper, predicate='above', object=lower)]
    relations.append(dict(subject=lower, predicate='below', object=upper))
    return dict(image=path.name, objects=objects, relations=relations)


def run_python(directory, *arguments):
    paths = [str(Path(__file__).parent), os.environ.get('PYTHONPATH', '')]
    environment = dict(os.environ, MMRAHP_DATA=str(directory), PYTHONPATH=os.pathsep.join(paths))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.fixture(scope='module')
def directory(tmp_path_factory):
    """A work directory with a model that tools/train.py trained from the user's config."""
    directory, rng = tmp_path_factory.mktemp('plugins'), random.Random(0)
    (root := directory / 'own').mkdir()
    offsets = [(rng.randrange(12), 30 + rng.randrange(18))[:: (-1) ** i] for i in range(12)]
    lines = [json.dumps(write_image(root / f'{i}.png', *pair)) for i, pair in enumerate(offsets)]
    files = {'train.jsonl': lines[:8], 'val.jsonl': lines[8:], 'objects.txt': ['red', 'green']}
    for name, rows in (files | {'predicates.txt': ['above', 'below']}).items():
        (root / name).write_text('\n'.join(rows) + '\n')
    base = str(ROOT / 'configs/rahp/owlvit_own.py')
    (directory / 'user.py').write_text(CONFIG.format(base=base))
    result = run_python(directory, ROOT / 'tools/train.py', 'user.py', '--work-dir', 'run')
    assert result.returncode == 0, result.stderr
    write_image(directory / 'new.png', red_y=44, green_y=2)
    return directory


def test_predict_with_import_uses_trained_components(directory):
    arguments = 'predict new.png --model run/iter_80.pth --top 2 --import user_components'
    result = run_python(directory, '-m', 'mmrahp', *arguments.split())
    graph = json.loads(result.stdout)
    assert [item['box'] for item in graph['objects']] == [[4, 44, 20, 60], [40, 2, 56, 18]]
    triplets = {(r['subject'], r['predicate'], r['object']) for r in graph['relations']}
    assert triplets == {(1, 'above', 0), (0, 'below', 1)}


def test_predict_without_import_names_the_option(directory):
    result = run_python(
        directory, '-m', 'mmrahp', 'predict', 'new.png', '--model', 'run/iter_80.pth'
    )
    assert result.returncode == 2 and '--import' in result.stderr
