"""The latency of `mmrahp serve` on loopback, compared with transformers' OWL-ViT."""

import itertools
import json
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx2
from benchmarks.harness import MODEL, Row, time_in_turn
from benchmarks.predict import BASELINE, build_baseline, encode_large_jpeg

from mmrahp.apis.server import Limits
from mmrahp.structures.photos import find_images
from mmrahp.utils.files import get_data_dir

CLIENT_COUNT = 8
PREDICATES = ('riding', 'holding', 'next to', 'behind', 'wearing')


@contextmanager
def _start_server() -> Iterator[httpx2.Client]:
    command = [sys.executable, '-m', 'mmrahp', 'serve', '--model', MODEL, '--port', '0']
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r'Serving on (\S+)', line) for line in server.stderr or ())
            if not (address := next(filter(None, matches), None)):
                raise RuntimeError('`mmrahp serve` did not start; run it to see the error')
            with httpx2.Client(base_url=f'{address[1]}/api', timeout=600) as client:
                yield client
        finally:
            server.kill()


@contextmanager
def _run_long_request(client: httpx2.Client, scene_id: str) -> Iterator[None]:
    """Keep the server encoding as many new predicates as it accepts, and then disconnect."""
    prefix = uuid.uuid4().hex[:6]
    body = {'predicates': [f'{prefix} {index}' for index in range(Limits.max_predicates)]}
    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        headers = {'Content-Type': 'application/json'}
        connection.request('POST', f'/api/scenes/{scene_id}/graph', json.dumps(body), headers)
        time.sleep(5)
        yield


def run() -> list[Row]:
    images = list(find_images([get_data_dir() / 'vrd' / 'images']))[-40:]
    run_baseline, large_jpeg = build_baseline(images[0]), encode_large_jpeg(images[0])
    jpegs, counter = itertools.cycle([path.read_bytes() for path in images]), itertools.count()
    vocabularies = itertools.cycle(itertools.combinations(PREDICATES, 3))
    start = time.perf_counter()
    with _start_server() as client, ThreadPoolExecutor(CLIENT_COUNT) as pool:

        def upload_image(jpeg: bytes, route: str = '/predict') -> dict:
            # The server caches features by the file's content, so each upload gets a unique suffix.
            files = {'photo': jpeg + str(next(counter)).encode()}
            return client.post(route, files=files).raise_for_status().json()

        def request_scene(route: str) -> None:
            request = {'predicates': ', '.join(next(vocabularies))}
            client.post(f'/scenes/{scene_id}/{route}', json=request).raise_for_status()

        upload_image(next(jpegs))
        startup = time.perf_counter() - start
        small, large, concurrent, baseline = time_in_turn(
            lambda: upload_image(next(jpegs)),
            lambda: upload_image(large_jpeg),
            lambda: list(pool.map(upload_image, itertools.islice(jpegs, CLIENT_COUNT))),
            run_baseline,
            rounds=5,
        )
        scene_id = upload_image(next(jpegs), '/scenes')['id']
        graph, visualization = time_in_turn(
            lambda: request_scene('graph'), lambda: request_scene('picture'), rounds=15
        )

        def request_graph() -> None:
            client.post(f'/scenes/{scene_id}/graph', json={}).raise_for_status()

        [idle] = time_in_turn(request_graph)
        with _run_long_request(client, scene_id):
            [contended] = time_in_turn(request_graph)
    uploads = {
        'a 640 px image': small,
        'a 12-megapixel image': large,
        f'per image with {CLIENT_COUNT} concurrent clients': concurrent / CLIENT_COUNT,
    }
    return [
        Row(f'`mmrahp serve --model {MODEL}`, from startup to the first graph', startup),
        *(Row(f'HTTP, {name}', seconds, BASELINE, baseline) for name, seconds in uploads.items()),
        Row('HTTP, new predicates for an uploaded image', graph),
        Row("HTTP, that graph's visualization", visualization),
        Row(
            'HTTP, a graph while 500 new predicates are encoded', contended, 'an idle server', idle
        ),
    ]
