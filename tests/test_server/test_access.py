import os
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import httpx2
import pytest
from playwright.sync_api import expect

from mmrahp.cli import main
from tests.test_server.harness import choose_image, find_program, run_server, wait_until

DOCUMENTATION = Path(__file__).parents[2] / 'docs' / 'serve.md'
# Chromium resolves every subdomain of localhost to loopback.
PUBLIC_HOST = 'graphs.localhost'


@pytest.fixture(scope='module')
def client(inferencer):
    with run_server(inferencer, public_hosts=[PUBLIC_HOST, 'one.invalid:443']) as client:
        yield client


@pytest.mark.parametrize(
    ('headers', 'expected_status'),
    [
        ({'Host': 'localhost:8000', 'Origin': 'http://localhost:8000'}, 422),
        ({'Host': '[::1]:8000'}, 422),
        ({'Host': 'other.invalid'}, 400),
        ({'Host': '[x'}, 400),
        ({'Origin': 'http://other.invalid'}, 403),
        ({'Origin': 'http://localhost:1'}, 403),
        ({'Origin': 'null'}, 403),
        ({'Origin': f'https://{PUBLIC_HOST}.other.invalid'}, 403),
        ({'Origin': f'https://{PUBLIC_HOST}:8443'}, 422),
        ({'Origin': f'https://{PUBLIC_HOST}:8443', 'Host': PUBLIC_HOST.upper()}, 422),
        ({'Origin': f'https://{PUBLIC_HOST}:1', 'Sec-Fetch-Site': 'same-site'}, 403),
        ({'Origin': 'https://one.invalid'}, 422),
        ({'Origin': 'https://one.invalid:8443'}, 403),
    ],
)
def test_server_host_and_origin_are_accepted_only_if_allowed(client, headers, expected_status):
    response = client.post('/api/scenes', headers=headers)  # 422: accepted, but has no file.
    assert response.status_code == expected_status
    assert ('--allowed-host' in response.json()['detail']) == (expected_status != 422)


@pytest.mark.parametrize(
    ('arguments', 'expected'),
    [
        ('', dict(public_hosts=[], max_predicates=500)),
        (
            '--allowed-host https://Graphs.example.org:8443/ --max-predicates 7 --timeout 9',
            dict(public_hosts=['graphs.example.org:8443'], max_predicates=7, request_timeout=9),
        ),
    ],
)
def test_serve_options_become_limits(arguments, expected, monkeypatch):
    create_app = Mock()
    monkeypatch.setattr('mmrahp.apis.inferencer.SceneGraphInferencer', Mock())
    monkeypatch.setattr('mmrahp.apis.server.create_app', create_app)
    monkeypatch.setattr('mmrahp.apis.server.create_server', Mock())
    main(['serve', '--port', '0', *arguments.split()])
    limits = vars(create_app.call_args.args[1])
    assert limits == limits | expected and '*' not in limits['allowed_hosts']


@pytest.mark.parametrize('host', ['*', 'a.org/path', 'a.org:99999', ''])
def test_serve_invalid_allowed_host_is_reported(host, capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['serve', '--allowed-host', host])
    assert 'NAME:PORT' in capsys.readouterr().err


@contextmanager
def run_nginx(server_block, directory):
    """Yield the loopback port of nginx, whose ``server_block`` listens on ``PORT``."""
    with socket.create_server(('127.0.0.1', 0)) as listener:
        port = listener.getsockname()[1]
    modules = 'client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'
    (directory / 'nginx.conf').write_text(
        # A worker must read this directory, which only its owner can.
        f'{"user root;" * (os.geteuid() == 0)} daemon off; pid nginx.pid; events {{}}\n'
        f'http {{ access_log off; {"".join(f"{name}_temp_path {name};" for name in modules)}\n'
        f'{server_block.replace("PORT", f"127.0.0.1:{port}")} }}'
    )
    command = [find_program('nginx'), '-p', directory, '-c', 'nginx.conf', '-e', 'stderr']
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: (directory / 'nginx.pid').exists() or process.poll() is not None)
            assert process.poll() is None
            yield port
        finally:
            process.terminate()


def test_page_behind_documented_nginx_predicts_after_login(client, open_page, image_path, tmp_path):
    server_block = re.search(r'```nginx\n(.*?)```', DOCUMENTATION.read_text(), re.DOTALL)[1]
    for documented, actual in [
        ('listen 443', 'listen PORT'),
        ('graphs.example.org', PUBLIC_HOST),
        ('127.0.0.1:8000', f'127.0.0.1:{client.base_url.port}'),
        ('/etc/nginx', str(tmp_path)),
    ]:
        assert documented in server_block
        server_block = server_block.replace(documented, actual)
    (tmp_path / 'mmrahp.htpasswd').write_text('user:{PLAIN}password\n')
    arguments = 'req -x509 -newkey rsa:2048 -nodes -subj /CN=a -keyout mmrahp.key -out mmrahp.crt'
    subprocess.run([find_program('openssl'), *arguments.split()], cwd=tmp_path, check=True)
    large_path = tmp_path / 'large.jpg'  # By default, nginx rejects more than 1 MB.
    large_path.write_bytes(image_path.read_bytes() + bytes(3_000_000))

    with run_nginx(server_block, tmp_path) as port:
        anonymous = httpx2.get(f'https://127.0.0.1:{port}/', verify=False, trust_env=False)
        assert anonymous.status_code == 401
        page = open_page(
            url=f'https://{PUBLIC_HOST}:{port}',
            ignore_https_errors=True,
            http_credentials={'username': 'user', 'password': 'password'},
        )
        choose_image(page, large_path)
        expect(page.locator('#relations')).to_contain_text('person')


def test_page_behind_default_nginx_with_path_prefix_predicts(
    client, open_page, image_path, tmp_path
):
    server_block = f'server {{ listen PORT; location /a/ {{ proxy_pass {client.base_url}/; }} }}'
    with run_nginx(server_block, tmp_path) as port:
        page = open_page(url=f'http://{PUBLIC_HOST}:{port}/a/')
        choose_image(page, image_path)
        expect(page.locator('#relations')).to_contain_text('person')
