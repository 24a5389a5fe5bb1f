"""Revisions, cached snapshots and failed downloads, against a loopback Hub."""

import hashlib
import re
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch

from mmrahp.encoders import hub
from mmrahp.encoders.clip import CLIP
from mmrahp.encoders.pins import PINS, Pin
from mmrahp.engine.external_weights import restore_external_weights, strip_external_weights
from mmrahp.utils.errors import InputError

FILENAME = 'model.safetensors'
OLD, NEW, OTHER = 'a' * 40, 'b' * 40, 'c' * 40
WEIGHTS = {
    commit: safetensors.torch.save({'w': torch.tensor([value])})
    for commit, value in {OLD: 1.0, NEW: 2.0, OTHER: 1.0}.items()
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        revision = self.path.split('/')[-2]
        commit = self.server.main_commit if revision == 'main' else revision
        self.content = WEIGHTS[commit]
        self.send_response(200)
        self.send_header('etag', hashlib.sha256(self.content).hexdigest())
        self.send_header('x-repo-commit', commit)
        self.send_header('content-length', len(self.content))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b'' if self.server.drops_downloads else self.content)

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setitem(PINS, 'org/pinned', Pin(OLD, hashlib.sha256(WEIGHTS[OLD]).hexdigest()))
    monkeypatch.setattr(hub.constants, 'HF_HUB_CACHE', str(tmp_path / 'hub'))
    monkeypatch.setattr(hub.constants, 'HF_HUB_OFFLINE', False)
    monkeypatch.setattr(time, 'sleep', lambda seconds: None)  # The Hub client's backoff.
    monkeypatch.delenv('MMRAHP_MODELS', raising=False)
    with ThreadingHTTPServer(('127.0.0.1', 0), HubHandler) as server:
        server.paths, server.main_commit, server.drops_downloads = [], NEW, False
        server.address = f'127.0.0.1:{server.server_port}'
        use_endpoint(monkeypatch, f'http://{server.address}')
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def use_endpoint(monkeypatch, url):
    download = partial(huggingface_hub.hf_hub_download, endpoint=url, token=False)
    monkeypatch.setattr(hub, 'hf_hub_download', download)
    huggingface_hub.close_session()  # A session reads the proxy variables when it is created.


def read_value(name):
    return safetensors.torch.load_file(hub.resolve_model_file(name, FILENAME))['w'].item()


@pytest.mark.parametrize(
    ('name', 'expected'),
    [('org/pinned', 1), ('org/pinned@main', 2), ('org/other', 2), (f'org/other@{OLD}', 1)],
)
def test_name_selects_its_revision_and_the_cache_needs_no_request(server, name, expected):
    assert read_value(name) == expected
    server.paths.clear()
    assert read_value(name) == expected and not server.paths


@pytest.mark.parametrize('has_symlinks', [True, False])
@pytest.mark.parametrize('cached_commit', [OLD, OTHER, NEW])
def test_cached_default_branch_serves_a_pin_only_with_the_pinned_weights(
    server, monkeypatch, cached_commit, has_symlinks
):
    server.main_commit = cached_commit
    path = hub.resolve_model_file('org/pinned@main', FILENAME)
    if not has_symlinks:
        path.resolve().replace(path)
    monkeypatch.setattr(hub.constants, 'HF_HUB_OFFLINE', True)
    if cached_commit == NEW:
        with pytest.raises(InputError, match=f'revision {OLD}'):
            read_value('org/pinned')
    else:
        assert read_value('org/pinned') == 1


def test_models_directory_serves_any_revision_and_prefers_the_named_one(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv('MMRAHP_MODELS', str(tmp_path))
    for name, commit in (('org/pinned', NEW), ('org/pinned@v1', OLD)):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / FILENAME).write_bytes(WEIGHTS[commit])
    assert [read_value(f'org/pinned{suffix}') for suffix in ('', '@v1', '@v2')] == [2, 1, 2]
    assert not server.paths


def test_clip_takes_a_revision_after_its_weights_name(server):
    path = CLIP(torch.device('cpu'), pretrained=f'openai@{NEW}')._weights_file
    assert path.read_bytes() == WEIGHTS[NEW] and 'vit_base_patch32_clip_224.openai' in str(path)


def test_transformers_loader_gets_the_pin_or_the_local_directory(server, tmp_path, monkeypatch):
    class Loader:
        @staticmethod
        def from_pretrained(name, **options):
            return name, options

    assert hub.load_pretrained(Loader, 'org/pinned', a=1) == ('org/pinned', dict(revision=OLD, a=1))
    (tmp_path / 'org/pinned').mkdir(parents=True)
    (tmp_path / 'org/pinned/config.json').touch()
    monkeypatch.setenv('MMRAHP_MODELS', str(tmp_path))
    assert hub.load_pretrained(Loader, 'org/pinned') == (tmp_path / 'org/pinned', {})


def save_without_backbone(name):
    state_dict = safetensors.torch.load_file(hub.resolve_model_file(name, FILENAME))
    source = dict(repository=name, prefix='')
    saved = strip_external_weights(dict(format_version=1, state_dict=state_dict, published=source))
    assert saved['state_dict'] == {}
    return saved


def test_checkpoint_pins_a_repository_that_is_not_in_the_table(server, tmp_path, monkeypatch):
    server.main_commit = OLD
    saved = save_without_backbone('org/other')
    server.main_commit = NEW
    monkeypatch.setattr(hub.constants, 'HF_HUB_CACHE', str(tmp_path / 'another machine'))
    assert read_value('org/other') == 2
    assert restore_external_weights(saved, 'a.pth')['state_dict']['w'] == 1


def test_checkpoint_without_a_revision_opens_with_the_cached_default_branch(server):
    saved = save_without_backbone('org/pinned@main')
    saved['published']['repository'] = 'org/pinned'
    del saved['published']['revision']
    server.paths.clear()
    assert restore_external_weights(saved, 'a.pth')['state_dict']['w'] == 2 and not server.paths


def test_dropped_download_names_its_cause_and_a_retry_works(server):
    server.drops_downloads = True
    with pytest.raises(InputError, match=r'org/pinned.*RemoteProtocolError.*MMRAHP_MODELS'):
        read_value('org/pinned')
    server.drops_downloads = False
    assert read_value('org/pinned') == 1


@pytest.mark.parametrize(
    ('proxy', 'cause'),
    [('http://me:secret@{}', '407'), ('socks://me:secret@{}', 'scheme'), ('http://{}x', 'port')],
)
def test_proxy_failure_names_its_cause_without_the_password(server, monkeypatch, proxy, cause):
    monkeypatch.setenv('https_proxy', proxy.format(server.address))
    monkeypatch.setenv('no_proxy', '')
    use_endpoint(monkeypatch, f'https://{server.address}')
    with pytest.raises(InputError, match=cause) as error:
        read_value('org/pinned')
    assert 'secret' not in str(error.value) and '\n' not in str(error.value)


def test_truncated_file_in_the_hub_cache_is_named(server):
    blob = hub.resolve_model_file('org/pinned', FILENAME).resolve()
    blob.chmod(0o600)
    blob.write_bytes(WEIGHTS[OLD][:-1])
    with pytest.raises(InputError, match=f'{blob.name}: .*truncated'):
        read_value('org/pinned')


def test_every_model_in_the_configs_is_pinned():
    root = Path(__file__).parents[2]
    text = ''.join(path.read_text() for path in (root / 'configs').rglob('*.py'))
    names = set(re.findall(r"(?:name='|weights='|hf://)([\w-]+/[\w.@-]+)'", text))
    assert 'google/owlvit-base-patch32' in names
    # docs/pretrained-models.md lists the exceptions.
    assert {n for n in names if '@' not in n} - PINS.keys() <= {'timm/resnet101.a1_in1k'}
