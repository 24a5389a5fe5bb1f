import json

import numpy as np
import pytest
import torch
from mmrahp_hpt.datasets import CenterView
from mmrahp_hpt.language.knowledge import ClassSet
from mmrahp_hpt.settings import configs_dir, load_method_config
from PIL import Image

from mmrahp.registry import MODELS
from projects.hpt.tests.tiny_backbone import get_tiny_backbone


@pytest.fixture(scope='session')
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp('cache')


@pytest.fixture(autouse=True)
def isolate_cache(cache_directory, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(cache_directory))


@pytest.fixture(scope='session')
def golden(shared_data):
    """The reference implementation's inputs and outputs for EuroSAT's base classes."""
    directory = shared_data / 'golden' / 'hpt'
    manifest = json.loads((directory / 'manifest.json').read_text())
    image_paths = [shared_data / manifest['image_root'] / name for name in manifest['images']]
    return {
        **{key: torch.from_numpy(v) for key, v in np.load(directory / 'eurosat_base.npz').items()},
        'parameters': manifest['parameters'],
        'images': torch.stack([CenterView()(image_path) for image_path in image_paths]),
        'labels': torch.tensor(manifest['labels']),
        'classes': ClassSet(
            manifest['classnames'], language=shared_data / 'gpt_data/description/EuroSAT.json'
        ),
    }


@pytest.fixture(scope='session')
def build_model():
    """Builds a config's model, in float32 by default."""

    def build(config, **backbone):
        cfg = load_method_config(str(configs_dir() / f'{config}.py'), '')
        cfg.model.backbone.update({'precision': 'float32', **backbone})
        torch.manual_seed(0)
        return MODELS.build(cfg.model)

    return build


@pytest.fixture
def tiny_backbone(monkeypatch):
    """Every model that the test builds gets this backbone."""
    monkeypatch.setattr('mmrahp_hpt.models.base.get_backbone', get_tiny_backbone)
    return get_tiny_backbone()


@pytest.fixture
def write_images():
    """Writes ``count`` noise images into ``directory``, and returns their paths."""
    generator = np.random.default_rng(0)

    def write(directory, count, suffix='.jpg'):
        directory.mkdir(parents=True, exist_ok=True)
        paths = [directory / f'{number}{suffix}' for number in range(count)]
        for path in paths:
            Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8)).save(path)
        return paths

    return write


@pytest.fixture
def write_language():
    """Writes five descriptions and graphs of each name, and returns the description file."""

    def write(directory, title, names):
        graph = {
            'Entities': ['leaf', 'long stem'],
            'Attributes': ['green'],
            'Entity-to-Entity Relationships': [dict(entity1='leaf', entity2='long stem')],
            'Entity-to-Attribute Relationships': [dict(entity='leaf', attribute='green')],
        }
        parts = dict(
            structure={name: [graph] * 5 for name in names},
            description={name: [f'A {name}, view {i}.' for i in range(5)] for name in names},
        )
        for part, content in parts.items():
            (directory / part).mkdir(parents=True, exist_ok=True)
            (directory / part / f'{title}.json').write_text(json.dumps(content))
        return directory / 'description' / f'{title}.json'

    return write


@pytest.fixture
def imagenet_layouts(tmp_path, monkeypatch, write_images, write_language):
    """A data root with eleven classes in the layouts of ImageNet and its variants."""
    root = tmp_path / 'data'
    names = ['tench', 'sea lion', 'missile', 'kite', 'hen', 'jay', 'newt', 'missile', 'toad', 'ox']
    names.append('tabby cat')
    synsets = [f'n{number:08}' for number in range(len(names))]
    layouts = {
        'imagenet/images/train': (synsets, 3),
        'imagenet/images/val': (synsets, 1),
        'imagenetv2/imagenetv2-matched-frequency-format-val': (map(str, range(len(names))), 1),
        'imagenet-sketch/images': (synsets, 1),
        'imagenet-adversarial/imagenet-a': (synsets[1::4], 2),
        'imagenet-rendition/imagenet-r': (synsets[3:5], 1),
    }
    for images, (directories, count) in layouts.items():
        for directory in directories:
            write_images(root / images / directory, count, '.JPEG')
        (root / images / 'README.txt').write_text('not a class')
        lines = [f'{synset} {name}\n' for synset, name in zip(synsets, names)]
        (root / images.partition('/')[0] / 'classnames.txt').write_text(''.join(lines))
    write_language(root / 'gpt_data', 'ImageNet', names)
    monkeypatch.setenv('MMRAHP_DATA', str(root))
    return root, names
