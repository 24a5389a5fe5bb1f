import pytest
from mmengine.config import Config

from mmrahp.engine.runner import Runner
from mmrahp.engine.trust import validate_components
from mmrahp.utils.errors import InputError
from mmrahp.utils.resources import configs_dir, list_builtin_models
from tests.test_hosts.tiny import write_vrd_dataset


@pytest.fixture
def novel_config(monkeypatch, tmp_path):
    monkeypatch.setenv('MMRAHP_DATA', str(write_vrd_dataset(tmp_path)))
    cfg = Config.fromfile(configs_dir() / 'rahp' / 'owlvit_vrd_novel.py')
    cfg.work_dir = str(tmp_path)
    return cfg


def test_for_testing_rejects_checkpoint_trained_on_novel_predicates(novel_config):
    with pytest.raises(InputError, match='trained on 21 predicates that the config holds out'):
        Runner.for_testing(novel_config, list_builtin_models()['owlvit_vrd'])


def test_for_training_rejects_different_validation_split(novel_config):
    novel_config.val_dataloader.dataset.novel_predicates = None
    with pytest.raises(InputError, match='training and validation sets differ'):
        Runner.for_training(novel_config)


def test_for_training_names_unknown_argument(novel_config):
    novel_config.model.relation_head.widht = 8
    with pytest.raises(InputError, match='cannot be built.*widht'):
        Runner.for_training(novel_config)


def test_validate_components_accepts_every_builtin_config():
    for path in (configs_dir() / 'rahp').rglob('*.py'):
        cfg = Config.fromfile(path)
        if cfg.get('train_cfg'):
            validate_components(cfg.model, path)
