import pytest
from PIL import Image


@pytest.fixture(scope='session')
def images(sample_images):
    """The sample images by name."""
    return {path.stem: Image.open(path).convert('RGB') for path in sample_images.iterdir()}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('no_proxy', '127.0.0.1')
