import asyncio
import itertools
import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch

from mmrahp.apis.server import app, scheduler
from mmrahp.apis.server.scheduler import MAX_RUNNING_JOBS
from mmrahp.encoders import text_cache
from tests.test_server.harness import (
    REQUEST,
    TIMEOUT_SECONDS,
    make_solid_image,
    post_predict,
    run_server,
    upload_image,
    wait_until,
)

UPLOAD_HEADERS = 'Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 900000'


@contextmanager
def send_raw_request(client, path, headers, body):
    with socket.create_connection(('127.0.0.1', client.base_url.port), TIMEOUT_SECONDS) as peer:
        peer.sendall(f'POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{body}'.encode())
        yield peer


def read_status(peer):
    return int(peer.recv(4096).split()[1])


class LongJobs:
    """Sends requests for 500 predicates that are not cached, which the real encoder works on."""

    def __init__(self, inferencer, monkeypatch):
        self.active_count = 0
        self._describe, self._request_ids = inferencer.describe, itertools.count(time.time_ns())
        monkeypatch.setattr(inferencer, 'describe', self._count_describe)

    def _count_describe(self, features, **options):
        is_long = len(options['predicates']) == 500
        self.active_count += is_long
        try:
            return self._describe(features, **options)
        finally:
            self.active_count -= is_long

    @contextmanager
    def send(self, client):
        prefix = next(self._request_ids) % 10**5
        body = json.dumps(REQUEST | {'predicates': [f'p{prefix} q{i}' for i in range(500)]})
        path = f'{upload_image(client, make_solid_image("red"))}/graph'
        headers = f'Content-Type: application/json\r\nContent-Length: {len(body)}'
        with send_raw_request(client, path, headers, body) as peer:
            yield peer


@pytest.fixture(scope='module')
def features(inferencer):
    features = inferencer.look(make_solid_image('red'))
    inferencer.describe(features, **REQUEST)  # Loads the weights.
    return features


@pytest.fixture
def long_jobs(inferencer, features, monkeypatch):
    monkeypatch.setattr(inferencer, 'look', lambda image: features)
    monkeypatch.setattr(scheduler, 'FIRST_LEVEL_SECONDS', 0.2)
    return LongJobs(inferencer, monkeypatch)


def test_server_long_requests_yield_to_others_and_stop_on_disconnect(client, long_jobs):
    with ExitStack() as stack:
        for _ in range(MAX_RUNNING_JOBS + 1):
            stack.enter_context(long_jobs.send(client))
        wait_until(lambda: long_jobs.active_count == MAX_RUNNING_JOBS + 1)
        assert post_predict(client, make_solid_image('red'), **REQUEST).status_code == 200
        assert long_jobs.active_count == MAX_RUNNING_JOBS + 1
        start = time.process_time()
    wait_until(lambda: long_jobs.active_count == 0)
    assert time.process_time() - start < 5


def test_server_long_request_times_out_with_504(inferencer, long_jobs):
    with run_server(inferencer, request_timeout=1) as client, long_jobs.send(client) as peer:
        assert read_status(peer) == 504
        wait_until(lambda: long_jobs.active_count == 0)


def test_server_shutdown_cancels_long_request_with_503(inferencer, long_jobs, monkeypatch):
    monkeypatch.setattr(app, 'SHUTDOWN_TIMEOUT_SECONDS', 0.1)
    with run_server(inferencer) as client, long_jobs.send(client) as peer:
        wait_until(lambda: long_jobs.active_count == 1)
        client.server.should_exit = True  # As uvicorn's handler of SIGTERM does.
        assert read_status(peer) == 503
        wait_until(lambda: long_jobs.active_count == 0)


def test_scheduler_long_job_gets_a_small_nonzero_share_beside_a_short_one(monkeypatch):
    monkeypatch.setattr(scheduler, 'FIRST_LEVEL_SECONDS', 0.4)
    long_job_seconds, matrix = [0.0], torch.ones(100, 100)

    def run_long_job():
        assert not text_cache.WAIT_FOR_LOCKS.get()
        start = time.thread_time()
        while True:
            matrix @ matrix
            long_job_seconds[0] = time.thread_time() - start

    def run_short_job():
        before = long_job_seconds[0]
        time.sleep(0.6)
        return long_job_seconds[0] - before

    async def run_jobs():
        queue = scheduler.Scheduler(2)
        task = asyncio.create_task(queue.run(run_long_job))
        await asyncio.to_thread(wait_until, lambda: long_job_seconds[0] > 0.5)
        try:
            return await queue.run(run_short_job)
        finally:
            task.cancel()

    assert 0 < asyncio.run(run_jobs()) < 0.6 / 4


def test_server_stalled_uploads_time_out_and_free_the_queue(inferencer):
    with run_server(inferencer, upload_timeout=1) as client, ExitStack() as stack:
        peers = [
            stack.enter_context(send_raw_request(client, '/api/scenes', UPLOAD_HEADERS, '--b\r\n'))
            for _ in range(32)
        ]
        assert client.post('/api/scenes').status_code == 503
        assert [read_status(peer) for peer in peers] == [408] * 32
        assert client.post('/api/scenes').status_code == 422


@pytest.mark.parametrize(('chunk_size', 'expected_status'), [(1, 408), (2000, 404)])
def test_server_upload_times_out_only_below_the_minimum_rate(
    inferencer, chunk_size, expected_status
):
    headers = f'Content-Type: application/json\r\nContent-Length: {2 + 15 * chunk_size}'
    with (
        run_server(inferencer, upload_timeout=1) as client,
        send_raw_request(client, '/api/scenes/x/graph', headers, '{}') as peer,
    ):
        for _ in range(15):
            if select.select([peer], [], [], 0.1)[0]:
                break
            peer.sendall(b' ' * chunk_size)
        assert read_status(peer) == expected_status


def test_server_full_queue_returns_503_and_recovers(inferencer, monkeypatch):
    is_busy, can_continue, look = threading.Event(), threading.Event(), inferencer.look

    def blocking_look(image):
        is_busy.set()
        can_continue.wait(60)
        return look(image)

    monkeypatch.setattr(inferencer, 'look', blocking_look)
    with run_server(inferencer, max_queue_size=1) as client, ThreadPoolExecutor(1) as pool:
        first = pool.submit(post_predict, client, make_solid_image('red'), **REQUEST)
        assert is_busy.wait(60)
        rejected, page = post_predict(client, make_solid_image('red'), **REQUEST), client.get('/')
        can_continue.set()
        assert [r.status_code for r in (rejected, page, first.result())] == [503, 200, 200]
        assert post_predict(client, make_solid_image('red'), **REQUEST).status_code == 200


def test_server_many_requests_overlap_up_to_the_limit(inferencer, monkeypatch):
    monkeypatch.setattr(scheduler, 'FIRST_LEVEL_SECONDS', 1000)
    # A barrier times out unless the predictions overlap.
    barrier, describe = threading.Barrier(MAX_RUNNING_JOBS), inferencer.describe
    active, active_counts = [], []

    def describe_at_barrier(*args, **kwargs):
        active.append(None)
        barrier.wait(60)
        graph = describe(*args, **kwargs)
        active_counts.append(len(active))
        active.pop()
        return graph

    monkeypatch.setattr(inferencer, 'describe', describe_at_barrier)
    request_count = 3 * MAX_RUNNING_JOBS
    with run_server(inferencer) as client, ThreadPoolExecutor(request_count) as pool:
        urls = [f'{upload_image(client, make_solid_image("red"))}/graph'] * request_count
        responses = list(pool.map(lambda url: client.post(url, json=REQUEST), urls))
    assert [response.status_code for response in responses] == [200] * request_count
    assert max(active_counts) == MAX_RUNNING_JOBS
