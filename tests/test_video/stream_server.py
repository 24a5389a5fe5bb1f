"""A camera's HTTP server, on the loopback interface."""

import base64
import io
import itertools
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tools.benchmarks.video_clips import write_clip

USER, PASSWORD, TOKEN = 'operator', 'pa55-word', 't0ken-value'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        credentials = base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()
        if self.headers['Authorization'] != f'Basic {credentials}':
            self.send_response(401)
            self.send_header('WWW-Authenticate', 'Basic realm="camera"')
            self.end_headers()
            return
        self.send_response(200)
        with suppress(OSError):
            self.server.send_body(self)

    def log_message(self, *_):
        pass


@contextmanager
def serve_stream(send_body):
    """Yield a URL with credentials. ``send_body`` ends the headers, and writes the body."""
    with ThreadingHTTPServer(('127.0.0.1', 0), Handler) as server:
        server.send_body = send_body
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f'http://{USER}:{PASSWORD}@127.0.0.1:{server.server_port}/{TOKEN}?key={TOKEN}'
        finally:
            server.shutdown()


def send_motion_jpeg(image, fps, sent_times):
    """Send ``image`` in real time until the client disconnects."""
    buffer = io.BytesIO()
    image.save(buffer, 'JPEG')
    headers = f'--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {buffer.tell()}\r\n\r\n'

    def send_body(handler):
        handler.send_header('Content-Type', 'multipart/x-mixed-replace;boundary=frame')
        handler.end_headers()
        for _ in itertools.count():
            sent_times.append(time.monotonic())
            handler.wfile.write(headers.encode() + buffer.getvalue() + b'\r\n')
            time.sleep(1 / fps)

    return send_body


def send_transport_stream(frames, has_length=False, stall=None):
    """Send ``frames`` at once, then keep the connection open until the event ``stall`` is set."""
    buffer = io.BytesIO()
    write_clip(buffer, frames, container_format='mpegts')

    def send_body(handler):
        if has_length:
            handler.send_header('Content-Length', len(buffer.getvalue()))
        handler.end_headers()
        handler.wfile.write(buffer.getvalue())
        if stall:
            stall.wait(60)

    return send_body
