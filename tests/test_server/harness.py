"""A real server on loopback, and what tests send to it."""

import io
import os
import shutil
import socket
import threading
import time
from contextlib import contextmanager

import httpx2
import pytest
from PIL import Image
from playwright.sync_api import expect

from mmrahp.apis.server import Limits, create_app, create_server

TIMEOUT_SECONDS = 120
REQUEST = {'objects': 'person, hat, jacket', 'predicates': 'on, wear, near', 'top': 4}
PHONE, DESKTOP = {'width': 390, 'height': 720}, {'width': 1440, 'height': 900}


@contextmanager
def run_server(inferencer, index=None, **limits):
    """Yield a client of a real server on a free loopback port."""
    server = create_server(create_app(inferencer, Limits(**limits), index))
    with socket.create_server(('127.0.0.1', 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f'http://127.0.0.1:{listener.getsockname()[1]}'
        try:
            with httpx2.Client(base_url=url, timeout=300, trust_env=False) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join()


def find_program(*names):
    """In CI, a skip would go unnoticed."""
    search_path = os.environ['PATH'] + os.pathsep + '/usr/sbin'
    if path := next(filter(None, (shutil.which(name, path=search_path) for name in names)), None):
        return path
    (pytest.fail if os.environ.get('CI') else pytest.skip)(f'needs {names[0]} on the PATH')


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def post_predict(client, content, **fields):
    return client.post('/api/predict', files={'photo': ('a.jpg', content)}, data=fields)


def upload_image(client, content):
    return '/api/scenes/' + client.post('/api/scenes', files={'photo': content}).json()['id']


def make_solid_image(color):
    Image.new('RGB', (40, 30), color).save(file := io.BytesIO(), 'PNG')
    return file.getvalue()


def wait_for_result(page):
    expect(page.locator('#download-json')).to_be_enabled()
    expect(page.locator('#progress')).to_be_hidden()


def choose_image(page, path):
    page.set_input_files('#file', path)
    wait_for_result(page)


def download_file(page, selector):
    with page.expect_download() as download:
        page.click(selector)
    return download.value
