import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class OneFileHub(BaseHTTPRequestHandler):
    """Every path is the file `{}`. Each request opens a new connection."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {'etag': 'abc', 'x-repo-commit': '0' * 40, 'content-length': 2}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b'{}')


def test_download_with_a_huge_etag_timeout_succeeds(tmp_path):
    code = 'from mmrahp.encoders.hub import *; print(resolve_model_file("a/b", "c").read_text())'
    with HTTPServer(('127.0.0.1', 0), OneFileHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = dict(
            HF_ENDPOINT=f'http://127.0.0.1:{hub.server_port}',
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_ETAG_TIMEOUT=str(10**9),
            HF_HUB_OFFLINE='0',
        )
        process = subprocess.run(
            [sys.executable, '-c', code], env=os.environ | variables, capture_output=True, text=True
        )
        hub.shutdown()
    assert process.stdout == '{}\n', process.stderr
