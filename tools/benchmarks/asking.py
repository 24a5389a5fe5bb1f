"""The commands that call an LLM, compared with a sequential loop of requests.

This times the client. A stub server on loopback returns a fixed response after a fixed delay, and
accepts any number of concurrent requests, as a hosted API does.
"""

import json
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import openai
from benchmarks.harness import CommandResult, Row, run_command
from mmrahp_hpt.language.generation import EXAMPLE_GRAPH, EXAMPLE_SENTENCE

from mmrahp.engine.converters.vg150 import PREDICATES
from mmrahp.prompts.mining import build_region_requests, list_all_triplets
from mmrahp.prompts.super_entities import read_super_entity_map

LATENCY_SECONDS = 0.5
BASELINE = 'a loop of `openai` requests'
REGIONS = {'region_descriptions': [f'part {n} of the subject on the object' for n in range(7)]}


@contextmanager
def _serve_stub(latency_seconds: float) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = self.rfile.read(int(self.headers['content-length']))
            response = REGIONS if b'Predicate:' in request else EXAMPLE_GRAPH
            text = EXAMPLE_SENTENCE if b'one sentence' in request else json.dumps(response)
            choice = {'message': {'content': text}, 'finish_reason': 'stop'}
            time.sleep(latency_seconds)
            self.send_response(200)
            self.send_header('content-type', 'application/json')
            self.end_headers()
            self.wfile.write(json.dumps({'choices': [choice]}).encode())

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(('127.0.0.1', 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f'http://127.0.0.1:{server.server_port}/v1'
        server.shutdown()


def _run_llm_command(url: str, *arguments: object, program: str = 'mmrahp') -> CommandResult:
    server = '--base-url', url, '--model', 'stub'
    return run_command(*arguments, *server, program=program, OPENAI_API_KEY='')


def _generate_bank(
    url: str, super_entities: str, predicate_count: int, directory: str
) -> tuple[str, CommandResult]:
    predicates = ','.join(PREDICATES[:predicate_count])
    path = Path(directory, f'{super_entities}{predicate_count}.json')
    options = '--super-entities', super_entities, '--predicates', predicates, '--out', path
    triplet_count = len(read_super_entity_map(super_entities)) ** 2 * predicate_count
    result = _run_llm_command(url, 'prompts', 'generate', *options)
    return f'`prompts generate`, {triplet_count:,} triplets', result


def _time_sequential_requests(url: str, super_entities: str, predicate_count: int) -> float:
    super_entity_map = read_super_entity_map(super_entities)
    triplets = list_all_triplets(super_entity_map, PREDICATES[:predicate_count])
    requests: Any = build_region_requests(triplets).values()
    start = time.perf_counter()
    with openai.OpenAI(base_url=url, api_key='none') as client:
        for request in requests:
            client.chat.completions.create(model='stub', messages=request.messages)
    return time.perf_counter() - start


def run() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        with _serve_stub(LATENCY_SECONDS) as url:
            latency = f'{LATENCY_SECONDS} s latency'
            name, result = _generate_bank(url, 'coarse', 2, directory)
            baseline = _time_sequential_requests(url, 'coarse', 2)
            rows.append(Row(f'{name}, {latency}', result.seconds, BASELINE, baseline, result.peak))
            classes = ','.join(f'flower {index}' for index in range(10))
            result = _run_llm_command(
                url, 'describe', '--classes', classes, '--out', directory, program='mmrahp_hpt'
            )
            workload = f'`mmrahp-hpt describe`, 10 classes, {latency}'
            rows.append(Row(workload, result.seconds, check=result.peak))
        with _serve_stub(0) as url:
            for count, condition in ((5, 'no latency'), (50, 'no latency'), (50, 'all cached')):
                name, result = _generate_bank(url, 'vg30', count, directory)
                rows.append(Row(f'{name}, {condition}', result.seconds, check=result.peak))
    return rows
