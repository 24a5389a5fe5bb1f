"""Records ``data/`` with release 0.1.0. The current code must never rewrite it.

To add a scenario, extract commit 512c8f7 to RELEASE, and run from the repository root::

    PYTHONPATH=RELEASE:. python -P tests/test_compatibility/record.py SCENARIO...

Without arguments it rewrites all files, checkpoints and outputs. The imports are the release's.
"""

import json
import os
import pprint
import shutil
import string
import sys
import tempfile
from pathlib import Path

import torch
from mmengine.config import Config

from mmrahp import Relation, SceneGraph, SceneObject
from mmrahp.cli import main as run_command
from mmrahp.engine.runner import Runner
from mmrahp.structures.jsonl import write_graphs
from tests.test_compatibility import scenarios
from tests.test_compatibility.stored_files import (
    DATA_DIRECTORY,
    WORKSPACE_PLACEHOLDER,
    write_workspace,
)
from tests.test_hosts import shrunk
from tests.test_prompts.chat_mock import ChatMock, last_message

BOXES = {
    'person': (20, 20, 500, 599),
    'hat': (150, 15, 370, 175),
    'glasses': (175, 170, 345, 220),
    'tie': (230, 370, 295, 470),
    'flag': (0, 0, 175, 400),
}
PREDICATES = ['wear', 'on', 'above', 'next to', 'has', 'behind']
RELATIONS = [(0, 'wear', 1), (2, 'on', 0), (1, 'above', 2), (4, 'next to', 1), (0, 'has', 3)]


def respond_with_descriptions(request):
    triplet = ' '.join(line.partition(': ')[2] for line in last_message(request).splitlines())
    details = 'in close contact', 'seen from the front', 'at the top', 'partly hidden'
    return json.dumps({'region_descriptions': [f'{triplet}, {detail}' for detail in details]})


def record_files(directory):
    shutil.rmtree(directory, ignore_errors=True)
    (directory / 'bert').mkdir(parents=True)
    letters = [prefix + letter for prefix in ('', '##') for letter in string.ascii_lowercase]
    words = sorted({*' '.join([*BOXES, *PREDICATES]).split(), *letters})
    tokens = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', '.', '?', *words]
    lists = {'objects.txt': BOXES, 'predicates.txt': PREDICATES, 'bert/vocab.txt': tokens}
    for name, lines in lists.items():
        (directory / name).write_text('\n'.join(lines) + '\n')
    objects = [SceneObject(label, box) for label, box in BOXES.items()]
    relations = [Relation(*triplet) for triplet in RELATIONS]
    image = str(directory / 'portrait.png')
    write_graphs(directory / 'graphs.jsonl', [SceneGraph(image, 512, 600, objects, relations)])
    objects = [SceneObject('café', (1.5, 2, 30, 40), 0.75, dict(id=7)), objects[0]]
    relations = [Relation(1, 'in front of', 0, 0.25, 0.5, True, dict(note='a'))]
    graphs = [SceneGraph(image, 512, 600, objects, relations, dict(split='val'))]
    write_graphs(directory / 'predictions.jsonl', [*graphs, SceneGraph(image, 0, 0)])
    super_entities = dict(person=['person'], thing=list(BOXES)[1:])
    (directory / 'super_entities.json').write_text(json.dumps(super_entities) + '\n')
    with ChatMock(respond_with_descriptions) as server:
        os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_MODEL='tiny', OPENAI_API_KEY='none')
        arguments = ['--super-entities', str(directory / 'super_entities.json')]
        arguments += ['--predicates', 'wear,on,above', '--out', str(directory / 'bank.json')]
        assert run_command(['prompts', 'generate', *arguments]) == 0
    for lock in directory.glob('.*.lock'):
        lock.unlink()


def record_checkpoint(name, runner, workspace, path=None):
    """Store the checkpoint at ``path``, or else the weights of ``runner``, as shapes."""
    if path is None:
        runner.save_checkpoint(workspace, 'weights.pth', None, False, False)
    checkpoint = torch.load(path or workspace / 'weights.pth')
    checkpoint['state_dict'] = {
        key: tuple(weight.shape) if weight.is_floating_point() else weight.tolist()
        for key, weight in checkpoint['state_dict'].items()
    }
    if optimizer := checkpoint.get('optimizer'):
        keys = {weight: key for key, weight in runner.model.named_parameters()}
        groups = runner.optim_wrapper.optimizer.param_groups
        order = [keys[w] for group in groups for w in group['params']]
        optimizer['state'] = {index: order[index] for index in optimizer['state']}
        optimizer['base_param_settings'].pop('params')
    text = pprint.pformat(checkpoint, indent=0, width=200, compact=True, sort_dicts=False)
    lines = text.replace(str(workspace), WORKSPACE_PLACEHOLDER).splitlines()
    output_path = DATA_DIRECTORY / 'checkpoints' / f'{name}.txt'
    output_path.parent.mkdir(exist_ok=True)
    output_path.write_text(''.join(f'{line.strip()}\n' for line in lines))


def configure_dataset(cfg, workspace):
    for name in ('train_dataloader', 'test_dataloader'):
        if cfg.get(name):
            cfg[name].dataset.update(ann_file='graphs.jsonl', novel_predicates=['behind'])
    cfg.work_dir = str(workspace / 'work')
    return cfg


def load_host_config(host, classifier, task, workspace):
    # Few detections limit CLIP's crops; random weights need no score threshold.
    detection_count = 5 if classifier == 'rahp' else 20
    test_cfg = dict(
        pe_net=dict(rcnn=dict(max_per_img=detection_count)),
        sgtr={},
        vs3=dict(max_per_img=detection_count, score_thr=0.0),
        ovsgtr=dict(max_per_img=detection_count),
    )[host]
    options = dict(task=task, classifier=classifier, cache_crops=False)
    cfg = shrunk.shrunk_host(host, workspace, workspace, **options)
    cfg.merge_from_dict({'model.detector.test_cfg': test_cfg} if test_cfg else {})
    return configure_dataset(cfg, workspace)


def record_checkpoints(workspace):
    for name, (host, classifier, task) in scenarios.HOST_CHECKPOINTS.items():
        cfg = load_host_config(host, classifier, task, workspace)
        record_checkpoint(name, Runner.for_training(cfg), workspace)
    test_dataloader = cfg.test_dataloader
    for classifier in ('rahp', 'recode'):
        cfg = Config.fromfile(shrunk.CONFIGS / 'table8' / f'{classifier}_vrd.py')
        cfg.test_dataloader, cfg.model.cache_crops = test_dataloader, False
        cfg.test_dataloader.dataset.pipeline[1].size = (256, 256)
        if classifier == 'rahp':
            super_entities = dict(person=['person'], thing=list(BOXES)[1:])
            cfg.model.classifier.bank = dict(
                type='EmbeddedPromptBank', super_entities=super_entities
            )
        runner = Runner.for_testing(configure_dataset(cfg, workspace), None)
        record_checkpoint(f'training_free_{classifier}', runner, workspace)
    config = scenarios.RELEASE_CONFIG
    cfg = scenarios.load_owlvit_config(config, workspace, scenarios.CUSTOM_CLASSIFIER)
    record_checkpoint('owlvit_custom_classifier', Runner.for_training(cfg), workspace)
    cfg = scenarios.load_owlvit_config(config, workspace, {'default_hooks.checkpoint.interval': 2})
    runner = Runner.for_training(cfg)
    runner.train()
    record_checkpoint('owlvit_training', runner, workspace, workspace / 'work' / 'iter_2.pth')


def record_outputs(name, workspace):
    sections = []
    for key, value in scenarios.SCENARIOS[name](workspace).items():
        assert value, f'{name}: output {key!r} is empty'
        sections.append(f'"{key}": ' + json.dumps(value).replace('], ["', '],\n  ["'))
    path = DATA_DIRECTORY / 'expected' / f'{name}.json'
    path.parent.mkdir(exist_ok=True)
    path.write_text('{\n' + ',\n'.join(sections) + '\n}\n')


if __name__ == '__main__':
    scenarios.select_cpu_float32()
    names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        if not names:
            record_files(DATA_DIRECTORY.resolve() / 'files')
        workspace = write_workspace(Path(directory))
        if not names:
            record_checkpoints(workspace)
        for name in names or scenarios.SCENARIOS:
            record_outputs(name, workspace)
