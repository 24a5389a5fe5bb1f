import argparse

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import DictAction

from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.engine.overrides import parse_value
from mmrahp.utils.errors import InputError
from mmrahp.utils.resources import configs_dir

SCALARS = st.none() | st.booleans() | st.integers() | st.sampled_from([1e-4, 'a/b.pth', 'on'])
VALUES = st.recursive(
    SCALARS, lambda items: st.lists(items) | st.lists(items).map(tuple), max_leaves=8
)


def load_with_overrides(*options, config='pe_net_vg.py'):
    arguments = [str(configs_dir() / 'rahp' / config), '--cfg-options', *options]
    return load_config(build_config_parser('').parse_args(arguments))


@given(VALUES)
def test_parse_value_without_spaces_equals_mmengine(value):
    assert parse_value(repr(value)) == value == DictAction._parse_iterable(repr(value))


@pytest.mark.parametrize(
    'text, expected',
    [
        ('standing on,holding', ['standing on', 'holding']),
        ('standing on, holding,', ['standing on', 'holding']),
        ('[\'standing on\', "next to"]', ['standing on', 'next to']),
        ('[1, 2],[3]', [[1, 2], [3]]),
        ('/My Data/run (2)/last.pth', '/My Data/run (2)/last.pth'),
        ('', ''),
    ],
)
def test_parse_value_with_inner_spaces_keeps_them(text, expected):
    assert parse_value(text) == expected


def test_parse_value_with_unbalanced_brackets_raises():
    with pytest.raises(argparse.ArgumentTypeError, match='unbalanced'):
        parse_value('[1,2')


def test_load_config_with_repeated_cfg_options_applies_all():
    key = 'train_dataloader.dataset.novel_predicates'
    cfg = load_with_overrides(
        f'{key}=standing on,holding', '--cfg-options', 'sync_bn=torch', 'param_scheduler.0.end=7'
    )
    assert cfg.train_dataloader.dataset.novel_predicates == ['standing on', 'holding']
    assert (cfg.sync_bn, cfg.param_scheduler[0].end) == ('torch', 7)


@pytest.mark.parametrize(
    'option, message',
    [
        ('load_form=None', 'did you mean load_from'),
        ('max_iters=5', 'max_iters: .* no such setting'),
        ('default_hooks.checkpoint.intervall=5', 'did you mean default_hooks.checkpoint.interval'),
        ('optim_wrapper.clip_grad.maxnorm=1', 'did you mean optim_wrapper.clip_grad.max_norm'),
        ('optim_wrapper.paramwise_cfg.bias_decay=1', 'did you mean .*bias_decay_mult'),
        ('auto_scale_lr.enabled=False', 'did you mean auto_scale_lr.enable'),
        ('model.detector.test_cfg.rcnn.max_per_image=5', 'did you mean .*rcnn.max_per_img'),
        ('model.classifiers.rahb.k=5', "no effect, since model.classifier is 'rahp'"),
        ('model.classifiers.fixed_prompt.temperature=1', 'no effect'),
        ('train_pipeline.1.short_side=300', r'set train_dataloader.dataset.pipeline.1.short_side'),
        ('param_scheduler.5.end=7', 'cannot override param_scheduler.5.end'),
    ],
)
def test_load_config_with_unused_override_raises(option, message):
    with pytest.raises(InputError, match=message):
        load_with_overrides(option)
