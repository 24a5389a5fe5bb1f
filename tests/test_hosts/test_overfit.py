"""Each tiny host overfits the generated dataset."""

import pytest

from tests.test_hosts.tiny import (
    HOSTS,
    compute_recall,
    load_tiny_detector_config,
    load_tiny_host_config,
    train_model,
)

MIN_RECALL = dict(predcls=90, sgdet=50)
# VS3 and OvSGTR train alike for every task, so one run is tested on both.
RUNS = [
    ('pe_net', 'rahp', 'predcls', 100),
    ('pe_net', 'native', 'predcls', 100),
    ('pe_net', 'rahp', 'sgdet', 120),
    ('sgtr', 'rahp', 'predcls', 250),
    ('sgtr', 'native', 'predcls', 200),
    ('sgtr', 'rahp', 'sgdet', 400),
    ('vs3', 'rahp', 'sgdet+predcls', 350),
    ('vs3', 'native', 'predcls', 300),
    ('ovsgtr', 'rahp', 'sgdet+predcls', 400),
    ('ovsgtr', 'native', 'predcls', 250),
]


@pytest.mark.slow
@pytest.mark.parametrize('host, classifier, tasks, steps', RUNS)
def test_host_overfits_eight_images(host, classifier, tasks, steps, image_dataset, tmp_path):
    tasks = tasks.split('+')
    cfg = load_tiny_host_config(
        host, image_dataset, tmp_path, steps, task=tasks[0], classifier=classifier
    )
    if (host, tasks) == ('pe_net', ['sgdet']):
        cfg.load_from = train_model(
            load_tiny_detector_config(host, image_dataset, tmp_path / 'detector', 300)
        )
    if (host, classifier) == ('vs3', 'rahp'):
        # A full-weight predicate loss would slow the training of this random detector.
        cfg.model.classifiers.rahp.loss = dict(type='FocalLoss', loss_weight=0.2)
    checkpoint = train_model(cfg)
    recalls = {task: compute_recall(cfg, checkpoint, task) for task in tasks}
    print(f'\nR@50 of {host} with {classifier} after {steps} steps: {recalls}')
    assert all(recalls[task] >= MIN_RECALL[task] for task in tasks)


@pytest.mark.parametrize('host', HOSTS)
def test_host_overfits_one_image(host, image_dataset, tmp_path):
    """A fast version of the test above."""
    cfg = load_tiny_host_config(host, image_dataset, tmp_path, 80, task='predcls')
    cfg.train_dataloader.batch_size = 1
    cfg.train_dataloader.dataset.indices = cfg.test_dataloader.dataset.indices = 1
    assert compute_recall(cfg, train_model(cfg), 'predcls') >= 90
