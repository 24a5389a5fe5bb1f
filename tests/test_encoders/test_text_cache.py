import multiprocessing
import time
import zlib
from functools import partial
from threading import Thread

import pytest
import torch

from mmrahp.encoders import text_cache
from mmrahp.utils.feature_cache import FeatureCache

encode_cached_texts = partial(text_cache.encode_cached_texts, chunk_size=3)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path / 'cache'))


def encode_texts(texts):
    return torch.tensor([[len(text), sum(map(ord, text)) / 7] for text in texts])


class RecordingEncoder:
    def __init__(self, interrupt_after=None):
        self.texts, self.interrupt_after = [], interrupt_after

    def __call__(self, texts):
        if len(self.texts) == self.interrupt_after:
            raise KeyboardInterrupt
        self.texts += texts
        return encode_texts(texts)


def test_each_text_is_encoded_once_per_namespace():
    encoder, texts = RecordingEncoder(), ['b', "it's", 'B', '', 'b', '猫', '1', '1.0']
    assert torch.equal(encode_cached_texts('one', texts, encoder), encode_texts(texts))
    texts = ['new', *reversed(texts)]
    assert torch.equal(encode_cached_texts('one', texts, encoder), encode_texts(texts))
    assert sorted(encoder.texts) == sorted(set(texts))
    assert encode_cached_texts('two', ['b'], lambda texts: -encode_texts(texts))[0, 0] == -1


def test_float16_request_stores_float32():
    assert encode_cached_texts('one', ['a'], encode_texts, torch.float16).dtype == torch.float16
    assert torch.equal(encode_cached_texts('one', ['a'], None), encode_texts(['a']))


def test_interrupted_encoding_resumes():
    texts, encoder = list('abcdefgh'), RecordingEncoder()
    with pytest.raises(KeyboardInterrupt):
        encode_cached_texts('one', texts, RecordingEncoder(interrupt_after=6))
    assert torch.equal(encode_cached_texts('one', texts, encoder), encode_texts(texts))
    assert encoder.texts == ['g', 'h']


def test_locked_chunk_is_deferred_and_encoded_after_the_timeout(monkeypatch):
    monkeypatch.setattr(text_cache, 'LOCK_TIMEOUT_SECONDS', 0.01)
    texts, encoder = list('abcdefg'), RecordingEncoder()
    with FeatureCache('one').acquire_lock(zlib.crc32(b'a') % text_cache.NUM_LOCKS, 0):
        assert torch.equal(encode_cached_texts('one', texts, encoder), encode_texts(texts))
    assert ''.join(encoder.texts) == 'defgabc'


@pytest.mark.parametrize('worker_type', [multiprocessing.get_context('fork').Process, Thread])
def test_concurrent_requests_divide_the_texts(tmp_path, worker_type):
    def encode_slowly(texts):
        time.sleep(0.05)
        with log_path.open('a') as file:
            file.write(''.join(texts))
        return encode_texts(texts)

    texts, log_path = list('abcdefghijkl'), tmp_path / 'log'
    arguments = 'one', texts, encode_slowly
    workers = [worker_type(target=encode_cached_texts, args=arguments) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert getattr(worker, 'exitcode', 0) == 0
    assert torch.equal(encode_cached_texts('one', texts, None), encode_texts(texts))
    assert sorted(log_path.read_text()) == texts
