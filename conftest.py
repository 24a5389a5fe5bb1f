"""Fixtures that all test directories share."""

import json
import logging
import os
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import settings
from mmengine.logging import MMLogger
from PIL import Image

from mmrahp.encoders import hub

# Tests use their own cache directory, which persists between runs.
os.environ.setdefault('MMRAHP_CACHE', str(Path(__file__).parent / '.pytest_cache' / 'mmrahp'))
# `transformers serve` downloads in a subprocess, which needs the capped timeout too.
os.environ['HF_HUB_ETAG_TIMEOUT'] = str(hub.constants.HF_HUB_ETAG_TIMEOUT)

settings.register_profile('repeatable', derandomize=True, deadline=None, max_examples=50)
settings.load_profile('repeatable')

# Photographs that dependencies ship, with model-labelled scene graphs.
# name: (package, resource, [(label, x1, y1, x2, y2)], [(subject, predicate, object)])
SAMPLES = {
    'astronaut': (
        'skimage', 'data/astronaut.png',
        [('person', 20, 15, 368, 512), ('jacket', 20, 150, 368, 512),
         ('helmet', 278, 343, 512, 512), ('flag', 0, 0, 95, 512), ('hair', 152, 15, 302, 130)],
        [(0, 'wearing', 1), (0, 'has', 4), (3, 'behind', 0), (2, 'near', 0)],
    ),
    'cameraman': (
        'skimage', 'data/camera.png',
        [('person', 0, 63, 300, 512), ('coat', 0, 105, 290, 385), ('camera', 258, 137, 332, 192),
         ('tripod', 232, 185, 410, 512)],
        [(0, 'wearing', 1), (2, 'on', 3), (0, 'behind', 2)],
    ),
    'cat': (
        'skimage', 'data/chelsea.png',
        [('cat', 0, 0, 405, 300), ('eye', 135, 85, 208, 147), ('eye', 295, 110, 344, 162),
         ('nose', 234, 222, 293, 266)],
        [(0, 'has', 1), (0, 'has', 2), (0, 'has', 3)],
    ),
    'coffee': (
        'skimage', 'data/coffee.png',
        [('cup', 171, 17, 411, 308), ('plate', 76, 68, 481, 390), ('spoon', 324, 66, 425, 327),
         ('table', 0, 0, 600, 400)],
        [(0, 'on', 1), (2, 'on', 1), (1, 'on', 3), (2, 'near', 0)],
    ),
    'motorcycle': (
        'skimage', 'data/motorcycle_left.png',
        [('motorcycle', 98, 75, 686, 452), ('wheel', 120, 236, 280, 400),
         ('wheel', 512, 285, 686, 452), ('bench', 38, 108, 285, 310), ('box', 527, 30, 593, 100),
         ('shelf', 340, 0, 720, 300)],
        [(0, 'has', 1), (0, 'has', 2), (3, 'behind', 0), (4, 'on', 5), (5, 'behind', 0)],
    ),
    'officer': (
        'matplotlib', 'mpl-data/sample_data/grace_hopper.jpg',
        [('person', 20, 22, 512, 600), ('hat', 156, 22, 373, 168), ('glasses', 176, 168, 360, 232),
         ('jacket', 20, 315, 512, 600), ('flag', 0, 0, 235, 520)],
        [(0, 'wearing', 1), (0, 'wearing', 2), (0, 'wearing', 3), (4, 'behind', 0)],
    ),
}  # fmt: skip


@pytest.fixture(autouse=True)
def detach_log_files():
    """A Runner's logger outlives its test, and later models would write to its file.

    That fails once anything has closed the file, as configuring ``logging`` does.
    """
    yield
    logger = MMLogger.get_current_instance()
    for handler in [h for h in logger.handlers if isinstance(h, logging.FileHandler)]:
        logger.removeHandler(handler)
        handler.close()


@pytest.fixture(scope='session')
def shared_data():
    """The research data beside the checkout. Use it only to compare with reference values."""
    directory = Path(__file__).resolve().parent.parent / 'shared' / 'data'
    if not directory.is_dir():
        # In CI, a skip would go unnoticed.
        abort = pytest.fail if os.environ.get('CI') else pytest.skip
        abort('needs the research data in ../shared/data')
    return directory


@pytest.fixture(scope='session')
def sample_images(tmp_path_factory):
    """A directory with ``NAME.jpg`` for each key of ``SAMPLES``. Do not modify it."""
    directory = tmp_path_factory.mktemp('sample_images')
    for name, (package, resource, _, _) in SAMPLES.items():
        with files(package).joinpath(resource).open('rb') as file:
            Image.open(file).convert('RGB').save(directory / f'{name}.jpg', quality=95)
    return directory


@pytest.fixture(scope='session')
def sample_dataset(tmp_path_factory, sample_images):
    """A dataset root in the layout of docs/own-data.md. Do not modify it.

    It holds ``images/``, ``objects.txt``, ``predicates.txt``, and the graphs of all the images in
    both ``train.jsonl`` and ``val.jsonl``.
    """
    root = tmp_path_factory.mktemp('sample_dataset')
    shutil.copytree(sample_images, root / 'images')
    graphs = []
    for name, (_, _, objects, relations) in SAMPLES.items():
        with Image.open(sample_images / f'{name}.jpg') as image:
            graph = dict(image=f'images/{name}.jpg', width=image.width, height=image.height)
        graph['objects'] = [dict(label=label, box=box) for label, *box in objects]
        graph['relations'] = [dict(subject=s, predicate=p, object=o) for s, p, o in relations]
        graphs.append(graph)
    contents = {
        'train.jsonl': list(map(json.dumps, graphs)),
        'val.jsonl': list(map(json.dumps, graphs)),
        'objects.txt': sorted({o['label'] for graph in graphs for o in graph['objects']}),
        'predicates.txt': sorted({r['predicate'] for graph in graphs for r in graph['relations']}),
    }
    for name, lines in contents.items():
        (root / name).write_text(''.join(f'{line}\n' for line in lines))
    return root


@pytest.fixture(scope='session')
def inferencer():
    """The light builtin model, for tests that do not depend on the model."""
    from mmrahp import SceneGraphInferencer

    return SceneGraphInferencer('owlvit_vrd')


@pytest.fixture(scope='session')
def default_inferencer():
    """The default model. Do not assert its exact scores, which change when it is retrained."""
    from mmrahp import SceneGraphInferencer

    return SceneGraphInferencer()
