"""A real OpenAI-compatible server on loopback: `transformers serve` with a tiny chat model."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
START_TIMEOUT_SECONDS = 600  # The first start downloads the model.


@contextmanager
def serve_local_llm(log_directory, model=MODEL):
    """Start the server, yield its base URL, and stop it."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name('transformers'), 'serve', model]
    command += ['--host', '127.0.0.1', '--port', str(port), '--device', 'cpu', '--dtype', 'float32']
    log = Path(log_directory, 'server.log')
    with log.open('w') as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f'the server did not start:\n{log.read_text()[-3000:]}')
                time.sleep(0.2)
            yield f'http://127.0.0.1:{port}/v1'
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(('127.0.0.1', port)) == 0
