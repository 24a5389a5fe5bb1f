"""A mock chat completions server on loopback, with scripted responses."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class MockResponse:
    text: str | list | None = ''
    finish_reason: str = 'stop'
    status: int = 200
    code: str | None = None
    headers: dict = field(default_factory=dict)
    delay: float = 0.0
    raw: str | None = None
    refusal: str | None = None

    def serialize_body(self):
        if self.raw is not None:
            return self.raw
        if self.status != 200:
            return json.dumps({'error': {'message': self.text, 'code': self.code}})
        message = {'role': 'assistant', 'content': self.text, 'refusal': self.refusal}
        return json.dumps({'choices': [{'message': message, 'finish_reason': self.finish_reason}]})


class ChatMock(ThreadingHTTPServer):
    """``respond`` maps a request's JSON to a ``MockResponse``, or to the text of a valid one."""

    def __init__(self, respond):
        super().__init__(('127.0.0.1', 0), _Handler)
        self.respond = respond
        self.url = f'http://127.0.0.1:{self.server_port}/v1'
        self.requests, self.arrivals, self.keys = [], [], set()
        self.paths, self.last_headers = [], None
        self.in_flight = self.max_in_flight = 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore the connection resets of clients that time out or are killed."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers['content-length'])))
        with server.lock:
            server.requests.append(request)
            server.paths.append(self.path)
            server.last_headers = self.headers
            server.arrivals.append(time.monotonic())
            server.keys.add(self.headers['authorization'])
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
            response = server.respond(request)
        response = MockResponse(response) if isinstance(response, str) else response
        time.sleep(response.delay)
        with server.lock:
            server.in_flight -= 1
        payload = response.serialize_body().encode()
        self.send_response(response.status)
        headers = {
            'content-type': 'application/json',
            'content-length': len(payload),
            **response.headers,
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


def get_last_message(request):
    return request['messages'][-1]['content']
