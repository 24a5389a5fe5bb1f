import io
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from mmrahp.apis.search import ImageIndex, build_index
from mmrahp.cli import main
from tests.test_server.harness import PHONE, run_server, wait_for_result

FILE_NAME = '<b>officer.jpg'


@pytest.fixture(scope='module')
def index(default_inferencer, sample_images, tmp_path_factory):
    directory = tmp_path_factory.mktemp('images')
    shutil.copy(sample_images / 'officer.jpg', directory / FILE_NAME)
    shutil.copy(sample_images / 'coffee.jpg', directory)
    index_directory = tmp_path_factory.mktemp('index')
    build_index([directory], index_directory, model=default_inferencer)
    return ImageIndex(index_directory, default_inferencer)


@pytest.fixture(scope='module')
def client(index):
    with run_server(index.inferencer, index) as client:
        yield client


def test_server_search_returns_the_hits_of_the_index_and_their_images(client, index):
    hits = client.post('/api/search', json={'query': ['person', 'wearing', 'hat']}).json()
    expected = [hit.to_dict() for hit in index.search('person, wearing, hat') if hit.relations]
    assert [hit['graph'] for hit in hits] == expected and hits[0]['name'] == FILE_NAME
    hit_url = f'/api/hits/{hits[0]["id"]}'
    assert Image.open(io.BytesIO(client.get(f'{hit_url}/photo').content)).size == (512, 600)
    assert Image.open(io.BytesIO(client.post(f'{hit_url}/picture').content)).width > 512

    path = Path(expected[0]['image'])
    moved_path = path.move(path.with_suffix('.moved'))
    responses = client.get(hit_url), client.post(f'{hit_url}/scene')
    moved_path.move(path)
    assert all(r.status_code == 404 and 'mmrahp index' in r.json()['detail'] for r in responses)
    assert client.get('/api/hits/unknown/photo').status_code == 404


@pytest.mark.parametrize(
    ('body', 'cause'), [({'query': 'person'}, 'SUBJECT'), ({'query': '*,*,*', 'top': 101}, 'top')]
)
def test_server_invalid_search_returns_cause(client, body, cause):
    response = client.post('/api/search', json=body)
    assert response.status_code == 422 and cause in response.json()['detail']


def test_serve_directory_without_index_is_reported(tmp_path, capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['serve', '--port', '0', '--index', str(tmp_path)])
    assert str(tmp_path) in capsys.readouterr().err


def test_page_search_opens_a_hit_with_its_pair_marked(open_page):
    page = open_page(PHONE)
    page.get_by_label('Subject', exact=True).fill('person')
    page.get_by_label('Object', exact=True).fill('hat')
    page.keyboard.press('Enter')
    hit = page.locator('#hits button').first
    expect(hit).to_contain_text(FILE_NAME)
    expect(hit.locator('img')).not_to_have_js_property('naturalWidth', 0)
    hit.click()
    expect(page.locator('#prompts .score').first).not_to_be_empty()
    labels = page.locator('#image text:visible').all_text_contents()
    assert sorted(label.split()[0] for label in labels) == ['hat', 'person']
    expect(page.locator('#image')).to_be_in_viewport(ratio=0.99)

    with page.expect_response('**/graph') as response:
        page.get_by_role('button', name='Show the whole graph').click()
    wait_for_result(page)
    relations = response.value.json()['graph']['relations']
    assert page.locator('#relations li').count() == len(relations) > 0
