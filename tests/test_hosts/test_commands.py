"""The hosts through the training scripts and the inferencer."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from mmrahp import SceneGraphInferencer
from mmrahp.engine.checkpoint import read_checkpoint
from tests.test_hosts.tiny import CONFIGS, HOSTS, load_tiny_host_config, train_model

ROOT = CONFIGS.parents[1]


@pytest.mark.parametrize(
    'host', ['pe_net', *(pytest.param(host, marks=pytest.mark.slow) for host in HOSTS[1:])]
)
def test_dist_train_with_one_rank_without_relations_finishes(host, image_dataset, tmp_path):
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, 3, task='sgcls', classifier='rahp')
    cfg.custom_imports = dict(imports='tests.test_hosts.rank_without_relations')
    cfg.train_dataloader.dataset.pipeline.insert(0, dict(type='DropRelationsOnRankOne'))
    cfg.dump(tmp_path / 'config.py')
    with socket.create_server(('127.0.0.1', 0)) as probe:
        port = probe.getsockname()[1]
    variables = dict(NNODES='2', PORT=str(port), PYTHON=sys.executable, PYTHONPATH=str(ROOT))
    command = ['bash', ROOT / 'tools/dist_train.sh', tmp_path / 'config.py', '1', '--amp']
    nodes = [
        subprocess.Popen(command, env={**os.environ, **variables, 'NODE_RANK': rank})
        for rank in '01'
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    weights = read_checkpoint(tmp_path / 'iter_3.pth')['state_dict']
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize('host', HOSTS)
def test_inferencer_with_moved_checkpoint_needs_no_dataset(host, image_dataset, tmp_path):
    data = shutil.copytree(image_dataset, tmp_path / 'data')
    classifier = 'rahp' if host == 'sgtr' else 'native'
    cfg = load_tiny_host_config(
        host, image_dataset, tmp_path / 'work', task='predcls', classifier=classifier
    )
    cfg.train_dataloader.dataset.data_root = cfg.test_dataloader.dataset.data_root = str(data)
    if host == 'sgtr':  # Untrained queries all predict one box, which gives no pair.
        cfg.train_cfg.max_iters = 40
    checkpoint = Path(train_model(cfg)).rename(tmp_path / 'moved.pth')
    shutil.rmtree(data)
    shutil.rmtree(tmp_path / 'work')

    image = Image.open(image_dataset / '0.png').resize((1200, 900))
    graph = SceneGraphInferencer(str(checkpoint))(image, top=5)
    assert 1 <= len(graph.relations) <= 5
    assert {item.label for item in graph.objects} <= set(
        (image_dataset / 'objects.txt').read_text().split('\n')
    )
    # The model's input is 96 pixels wide; the boxes are in pixels of the original image.
    assert 96 < max(item.box[2] for item in graph.objects) <= 1200.01
