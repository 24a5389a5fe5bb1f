"""Merged optimizer groups and data-loading workers change no result."""

import pytest
import torch
from torch.utils.data import DataLoader

from mmrahp.engine.optimizer_groups import merge_groups_during_step
from mmrahp.engine.runner import Runner
from mmrahp.structures.photos import load_image
from mmrahp.utils.errors import exit_on_input_error


def test_merged_groups_give_same_weights_and_state():
    results, group_counts = [], []
    for is_merged in (False, True):
        weights = [torch.full((2,), index + 1.0, requires_grad=True) for index in range(4)]
        groups = [dict(params=[weight], lr=0.1 * (1 + i % 2)) for i, weight in enumerate(weights)]
        optimizer = torch.optim.AdamW(groups)
        if is_merged:
            merge_groups_during_step(optimizer)
        optimizer.register_step_pre_hook(lambda o, *_: group_counts.append(len(o.param_groups)))
        for _ in range(2):
            torch.cat(weights).square().sum().backward()
            optimizer.step()
            optimizer.param_groups[0]['lr'] /= 2
        state = optimizer.state_dict()
        results.append((weights, state['state'], state['param_groups']))
    assert group_counts == [4, 4, 2, 3]
    torch.testing.assert_close(results[1][:2], results[0][:2], rtol=0, atol=0)
    assert results[1][2] == results[0][2]


@pytest.mark.parametrize('has_gpu', [False, True])
def test_dataloader_has_workers_by_default_on_gpu_only(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: has_gpu)
    cfg = dict(dataset=[1, 2], sampler=dict(type='DefaultSampler'))
    for options in ({}, dict(num_workers='auto')):
        loader = Runner.build_dataloader(cfg | options, seed=0)
        assert (loader.num_workers > 0) == loader.persistent_workers == has_gpu
    assert Runner.build_dataloader(cfg | dict(num_workers=0)).num_workers == 0


@pytest.mark.filterwarnings('ignore:.*fork:DeprecationWarning')
def test_input_error_in_worker_is_reported_as_without_workers(tmp_path, capsys):
    (tmp_path / 'broken.jpg').write_text('not an image')
    messages = []
    for options in ({}, dict(num_workers=1, multiprocessing_context='fork')):
        with pytest.raises(SystemExit), exit_on_input_error('train.py'):
            list(DataLoader([tmp_path / 'broken.jpg'], None, collate_fn=load_image, **options))
        messages.append(capsys.readouterr().err)
    assert 'broken.jpg' in messages[0] and messages[1] == messages[0]
