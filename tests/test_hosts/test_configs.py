"""Every config of the paper's tables builds, at full size except for BERT."""

import re

import pytest
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS, DefaultScope
from transformers.initialization import no_init_weights

from mmrahp.engine.converters import vg150
from mmrahp.registry import DATASETS, HOOKS, MODELS, TRANSFORMS
from mmrahp.structures.splits import PREDICATE_SPLITS, apply_split
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.files import write_json
from tests.test_hosts.tiny import CONFIGS, write_vrd_dataset

# The builtin models' configs are trained in tests/test_models and tests/test_engine.
NAMES = [str(path.relative_to(CONFIGS)) for path in sorted(CONFIGS.rglob('*.py'))]
NAMES = [name for name in NAMES if not re.search('owlvit|siglip', name)]


VOCABULARIES = {
    'VGDataset': Vocabulary(vg150.OBJECTS, vg150.PREDICATES),
    'OpenImagesDataset': Vocabulary(
        [f'object {index}' for index in range(601)], [*PREDICATE_SPLITS['oiv6'], 'at', 'on']
    ),
}


@pytest.fixture(scope='module')
def data_directory(tmp_path_factory):
    return write_vrd_dataset(tmp_path_factory.mktemp('data'))


def get_vocabulary(dataset):
    """Check a dataset's config, and return its vocabulary with its split."""
    if dataset.type == 'ConcatDataset':
        # Only the last dataset's files exist here; the Runner compares their vocabularies.
        return get_vocabulary(dataset.datasets[-1])
    if dataset.type not in VOCABULARIES:
        return DATASETS.build(dict(dataset, lazy_init=True)).vocabulary
    assert all(callable(TRANSFORMS.build(step)) for step in dataset.pipeline)
    splits = dataset.get('novel_predicates'), dataset.get('novel_objects')
    return apply_split(VOCABULARIES[dataset.type], *splits)


@pytest.mark.parametrize('name', NAMES)
def test_config_builds_model_optimizer_and_hooks(
    name, image_dataset, data_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv('MMRAHP_DATA', str(data_directory))
    cfg = Config.fromfile(CONFIGS / name)
    loaders = filter(None, (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader))
    [vocabulary] = {get_vocabulary(loader.dataset) for loader in loaders}
    for component, key in (('language_model', 'name'), ('bbox_head', 'lang_model_name')):
        if key in cfg.model.get('detector', {}).get(component, {}):
            cfg.model.detector[component][key] = str(image_dataset / 'bert')
    bank = cfg.model.get('classifiers', {}).get('rahp', {}).get('bank', {})
    if 'path' in bank:
        content = dict(format='mmrahp-prompt-bank', version=1, super_entities=['male'])
        content['descriptions'] = {'near': {'male': {'male': ['two men side by side']}}}
        write_json(bank_file := tmp_path / 'bank.json', content)
        bank['path'] = str(bank_file)

    with DefaultScope.overwrite_default_scope('mmrahp'), no_init_weights():
        model = MODELS.build(dict(cfg.model, vocabulary=vocabulary.to_dict()))
        assert any(p.requires_grad for p in model.parameters()) == ('train_cfg' in cfg)
        if 'train_cfg' in cfg:
            optim_wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
            for scheduler in cfg.param_scheduler:
                PARAM_SCHEDULERS.build(dict(dict(end=10**7), **scheduler, optimizer=optim_wrapper))
                assert max(scheduler.get('milestones', [0])) < cfg.train_cfg.max_iters
            for hook in cfg.get('custom_hooks', []):
                HOOKS.build(hook)
            total_batch_size = 4 * cfg.train_dataloader.batch_size
            total_batch_size *= cfg.optim_wrapper.get('accumulative_counts', 1)
            assert cfg.auto_scale_lr.enable
            assert cfg.auto_scale_lr.get('base_batch_size', total_batch_size) == total_batch_size
    if rahp := cfg.model.get('classifiers', {}).get('rahp'):
        assert rahp.exact
        assert name.startswith(('vrd/', 'table7/')) or rahp.bank.fill_names
    if 'sweep' in cfg:
        value = cfg
        for key in cfg.sweep.key.split('.'):
            value = value[key]
        assert isinstance(value, dict) or value in cfg.sweep['values']


def test_readme_lists_every_config():
    linked = re.findall(r'\]\(([\w/]+\.py)\)', (CONFIGS / 'README.md').read_text())
    assert {name for name in linked if not re.search('owlvit|siglip', name)} == set(NAMES)


@pytest.mark.parametrize(
    'host, detector',
    [('pe_net_vg', 'faster_rcnn_vg'), ('sgtr_vg', 'detr_vg'), ('sgtr_oiv6', 'detr_oiv6')],
)
def test_load_from_names_last_detector_checkpoint(host, detector):
    last = Config.fromfile(CONFIGS / f'detectors/{detector}.py').train_cfg.max_iters
    assert Config.fromfile(CONFIGS / f'{host}.py').load_from == [
        f'work_dirs/{detector}/iter_{last}.pth',
        f'work_dirs/pretrained/{detector}.pth',
    ]
