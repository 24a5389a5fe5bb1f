import pytest

from tests.test_hosts.tiny import write_image_dataset


@pytest.fixture(scope='session')
def image_dataset(tmp_path_factory):
    """The directory of the generated dataset."""
    return write_image_dataset(tmp_path_factory.mktemp('images'))
