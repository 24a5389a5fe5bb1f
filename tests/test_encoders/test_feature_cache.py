"""The feature cache is bounded, and gives correct features whatever the state of the disk."""

import errno
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmrahp.encoders.owlvit import Patches
from mmrahp.encoders.patch_cache import cached_patches
from mmrahp.encoders.region_cache import encode_cached_regions
from mmrahp.encoders.text_cache import encode_cached_texts
from mmrahp.utils import feature_cache
from mmrahp.utils.errors import InputError
from mmrahp.utils.feature_cache import FILENAME, FeatureCache, get_size_limit

EXPECTED = torch.tensor([[0.5, -0.5, 0.5, 0.5], [0.5, 0.5, 0.5, -0.5]])  # Exact in float16.
IMAGE = torch.zeros(3, 4, 4, dtype=torch.uint8)
BOXES = torch.tensor([[0, 0, 2, 2], [1, 0, 3, 3.0]])
MEGABYTE = bytes(1_000_000)
CORRUPTIONS = {
    'empty': lambda content: b'',
    'truncated': lambda content: content[:40_000],
    'garbage': lambda content: b'garbage' * 100,
    'renamed column': lambda content: content.replace(b'checksum', b'xxxxxxxx'),
    'changed values': lambda content: content.replace(b'\0\xb8', b'\0\x38').replace(
        b'\0\0\xbf', b'\0\0\x3f'
    ),
}


class StubEncoder:
    """Returns rows of ``EXPECTED``, and records how many each call computes."""

    name, dtype, grid, device = 'stub', torch.float32, None, torch.device('cpu')

    def __init__(self):
        self.cfg, self.row_counts = dict(type='Stub'), []

    def encode_rows(self, indices):
        self.row_counts.append(len(indices))
        return EXPECTED[list(map(int, indices))]

    def encode_regions(self, image, boxes):
        return self.encode_rows(boxes[:, 0])

    def encode_image(self, image):
        return Patches(self.encode_rows([0, 1]), *EXPECTED.repeat(4, 1, 1).unbind())


@pytest.fixture(autouse=True)
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path / 'cache'))
    monkeypatch.delenv('MMRAHP_CACHE_SIZE', raising=False)
    return tmp_path / 'cache' / FILENAME


@pytest.fixture
def encoder():
    return StubEncoder()


@pytest.fixture(params=['texts', 'patches', 'regions'])
def encode_cached(request, encoder):
    return dict(
        texts=lambda: encode_cached_texts('stub', ['0', '1'], encoder.encode_rows),
        patches=lambda: torch.stack(cached_patches(encoder, IMAGE)).mean(dim=0),
        regions=lambda: encode_cached_regions(encoder, IMAGE, BOXES),
    )[request.param]


def write_entries(**entries):
    for key, value in entries.items():
        with FeatureCache('test') as cache:
            cache.write_entries({key: value})


def read_keys(keys):
    with FeatureCache('test') as cache:
        return ''.join(sorted(cache.read_entries(keys)))


@pytest.mark.parametrize('corrupt', CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_file_is_a_miss_and_is_repaired(encode_cached, encoder, cache_path, corrupt):
    encode_cached()
    cache_path.write_bytes(corrupt(cache_path.read_bytes()))
    assert torch.equal(encode_cached(), EXPECTED) and len(encoder.row_counts) == 2
    encode_cached()
    encoder.row_counts.clear()
    assert torch.equal(encode_cached(), EXPECTED) and not encoder.row_counts


@pytest.mark.parametrize('value', [b'', b'abc', bytes(16), 'text', 7, None])
def test_corrupt_value_is_a_miss(encode_cached, cache_path, value):
    encode_cached()
    with closing(sqlite3.connect(cache_path)) as connection, connection:
        connection.execute('UPDATE entries SET value = ? WHERE rowid = 1', [value])
    assert torch.equal(encode_cached(), EXPECTED)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(index=st.integers(0, 1000), mask=st.integers(1, 255))
def test_any_changed_byte_leaves_the_features_correct(encode_cached, cache_path, index, mask):
    cache_path.unlink(missing_ok=True)
    encode_cached()
    content = bytearray(cache_path.read_bytes())
    offsets = torch.frombuffer(content, dtype=torch.uint8).nonzero()[:, 0].tolist()
    content[offsets[index % len(offsets)]] ^= mask
    cache_path.write_bytes(content)
    assert torch.equal(encode_cached(), EXPECTED)


def test_unusable_directory_warns_once(encode_cached, cache_path, caplog):
    cache_path.parent.write_text('a file')
    assert torch.equal(encode_cached(), EXPECTED) and torch.equal(encode_cached(), EXPECTED)
    assert caplog.text.count('set MMRAHP_CACHE') == 1


def test_read_only_cache_is_still_read(encoder, monkeypatch, caplog):
    """File modes do not restrict root, so this opens the database read-only instead."""

    def fail_to_lock(*_):
        raise OSError(errno.EROFS, 'Read-only file system')

    connect = sqlite3.connect
    encode_cached_texts('stub', ['1'], encoder.encode_rows)
    monkeypatch.setattr(feature_cache, 'FileLock', fail_to_lock)
    monkeypatch.setattr(feature_cache, 'ACCESS_RESOLUTION_SECONDS', 0)
    monkeypatch.setattr(sqlite3, 'connect', lambda p, **_: connect(f'file:{p}?mode=ro', uri=True))
    assert torch.equal(encode_cached_texts('stub', ['1'], None), EXPECTED[1:]) and not caplog.text
    assert torch.equal(encode_cached_texts('stub', ['0', '1'], encoder.encode_rows), EXPECTED)
    assert encoder.row_counts == [1, 1] and caplog.text.count('readonly database') == 1


def test_full_cache_is_still_read(caplog):
    write_entries(a=b'value')
    with FeatureCache('test') as cache:
        cache._connection.execute('PRAGMA max_page_count = 1')
        cache.write_entries(dict(b=MEGABYTE))
        assert cache.read_entries('ab') == dict(a=b'value')
    assert 'disk is full' in caplog.text


def test_regions_are_encoded_once_per_image_box_and_encoder(encoder):
    encode_cached_regions(encoder, IMAGE, BOXES[1:])
    for indices in ([0, 1, 0], [1, 0]):
        assert torch.equal(encode_cached_regions(encoder, IMAGE, BOXES[indices]), EXPECTED[indices])
    encode_cached_regions(encoder, IMAGE + 1, BOXES)
    encoder.cfg = dict(type='Other')
    encode_cached_regions(encoder, IMAGE, BOXES)
    assert encoder.row_counts == [1, 1, 2, 2]


def test_eviction_removes_the_least_recently_used_entries(cache_path, monkeypatch, caplog):
    monkeypatch.setenv('MMRAHP_CACHE_SIZE', '3.5MB')
    monkeypatch.setattr(feature_cache, 'ACCESS_RESOLUTION_SECONDS', 0)
    write_entries(a=MEGABYTE, b=MEGABYTE, c=MEGABYTE)
    assert read_keys('a') == 'a' and not caplog.text
    write_entries(d=MEGABYTE)
    assert read_keys('abcd') == 'acd' and cache_path.stat().st_size <= 3_500_000
    assert caplog.text.count('Raise MMRAHP_CACHE_SIZE') == 1
    monkeypatch.setenv('MMRAHP_CACHE_SIZE', '1.5MB')
    write_entries(e=MEGABYTE)
    assert read_keys('abcde') == 'e' and cache_path.stat().st_size <= 1_500_000


def test_concurrent_writes_with_eviction_keep_values_intact(cache_path, monkeypatch, caplog):
    def write_and_read(index):
        with FeatureCache('test') as cache:
            cache.write_entries({str(index): bytes([index]) * 100_000})
            return cache.read_entries(list(map(str, range(40))))

    monkeypatch.setenv('MMRAHP_CACHE_SIZE', '1MB')
    with ThreadPoolExecutor(4) as pool:
        for entries in pool.map(write_and_read, range(40)):
            assert entries and all(v == bytes([int(k)]) * 100_000 for k, v in entries.items())
    assert cache_path.stat().st_size <= 1_000_000 and 'cannot store' not in caplog.text


def test_write_removes_only_stale_legacy_files(cache_path, monkeypatch):
    digest = f'{"0f" * 32}.safetensors'
    removed = ['text/a.v1.sqlite', 'text/a.v1.sqlite.3.lock', f'crops-v1/0f/{digest}']
    kept = ['outputs.sqlite', 'stream.answers.jsonl', 'text/notes.txt', f'patches-v1/{digest}']
    directory = cache_path.parent
    for name in removed + kept:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    for name in ('text', 'crops-v1'):
        os.utime(directory / name, (0, 0))
    monkeypatch.setenv('MMRAHP_CACHE_SIZE', '1KB')
    write_entries(a=MEGABYTE)
    files = {path for path in directory.rglob('*') if path.is_file()}
    assert files == {directory / name for name in [*kept, FILENAME]}
    assert not (directory / 'crops-v1').exists()


@pytest.mark.parametrize(
    ('value', 'expected'), [('', 10**10), ('0', 0), ('1.5 gb', 15 * 10**8), ('20M', 2 * 10**7)]
)
def test_size_limit_parses_units(monkeypatch, value, expected):
    monkeypatch.setenv('MMRAHP_CACHE_SIZE', value)
    assert get_size_limit() == expected


@pytest.mark.parametrize('value', ['-1', 'large', '10 GiB'])
def test_invalid_size_limit_is_rejected(monkeypatch, value):
    monkeypatch.setenv('MMRAHP_CACHE_SIZE', value)
    with pytest.raises(InputError, match=f"MMRAHP_CACHE_SIZE='{value}'"):
        get_size_limit()
