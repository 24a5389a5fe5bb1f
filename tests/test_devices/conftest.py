import pytest

from tests.test_devices.synthetic import write_tiny_dataset


@pytest.fixture(scope='session')
def tiny_dataset(tmp_path_factory):
    return write_tiny_dataset(tmp_path_factory.mktemp('tiny_dataset'))
