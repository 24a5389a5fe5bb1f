import shutil

import pytest

from mmrahp import SceneGraphInferencer, build_index


@pytest.fixture(scope='session')
def model():
    """The default model with the feature cache, so that each sample is extracted only once."""
    inferencer = SceneGraphInferencer()
    inferencer.model.set_feature_caching(True)
    return inferencer


@pytest.fixture(scope='session')
def indexed_samples(tmp_path_factory, sample_images, model):
    """A directory with the samples in ``images/``, and their ``index/``. Do not modify it."""
    root = tmp_path_factory.mktemp('indexed_samples')
    shutil.copytree(sample_images, root / 'images')
    build_index(root / 'images', root / 'index', model=model)
    return root


@pytest.fixture
def library(indexed_samples, tmp_path, monkeypatch):
    """A copy of ``indexed_samples``, as the working directory."""
    root = shutil.copytree(indexed_samples, tmp_path / 'library')
    monkeypatch.chdir(root)
    return root
