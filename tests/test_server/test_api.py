import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from mmrahp.cli import main
from tests.test_server.harness import (
    REQUEST,
    make_solid_image,
    post_predict,
    run_server,
    upload_image,
)


def test_server_concurrent_clients_get_independent_graphs(client, inferencer, image_path):
    image_paths = [image_path, image_path.with_name('coffee.jpg')] * 4
    objects = ['person,hat', 'cup,plate', 'person,jacket', 'spoon,cup'] * 2
    predicates = ['on', 'near', 'wear', 'behind', 'ride', 'above', 'has', 'next to']
    cases = list(zip(image_paths, objects, predicates))

    def send_request(case):
        return post_predict(
            client, case[0].read_bytes(), objects=case[1], predicates=case[2], top=3
        )

    with ThreadPoolExecutor(8) as pool:
        graphs = [response.json() for response in pool.map(send_request, cases)]
    features = {path: inferencer.look(path) for path in set(image_paths)}
    for actual, (path, objects, predicate) in zip(graphs, cases):
        expected = inferencer.describe(features[path], objects=objects, predicates=predicate, top=3)
        assert actual == expected.to_dict() | {'image': 'a.jpg'}
        assert {relation['predicate'] for relation in actual['relations']} == {predicate}


def test_server_uploaded_image_gives_graph_prompts_and_visualization(
    client, inferencer, image_path
):
    scene_url = upload_image(client, image_path.read_bytes())
    actual = client.post(f'{scene_url}/graph', json=REQUEST).json()
    predicates = [relation['predicate'] for relation in actual['graph']['relations']]
    assert len(predicates) == REQUEST['top']
    assert [edge['text'] for edge in actual['diagram']['edges']] == predicates

    features = inferencer.look(image_path)
    expected = inferencer.explain(
        features, inferencer.describe(features, **REQUEST), 1, predicates=REQUEST['predicates']
    )
    prompts = client.post(f'{scene_url}/relations/1/prompts', json=REQUEST).json()
    assert expected and [(p['description'], p['score']) for p in prompts] == expected
    assert client.post(f'{scene_url}/relations/4/prompts', json=REQUEST).status_code == 404

    assert Image.open(io.BytesIO(client.get(f'{scene_url}/photo').content)).size == (512, 600)
    visualization = Image.open(
        io.BytesIO(client.post(f'{scene_url}/picture', json=REQUEST).content)
    )
    assert visualization.width > 512 + actual['diagram']['size'][0]


def test_server_empty_graph_has_reason_and_best_score(client, image_path):
    scene_url = upload_image(client, image_path.read_bytes())
    empty = client.post(f'{scene_url}/graph', json={'threshold': 1}).json()
    best = client.post(f'{scene_url}/graph', json={'threshold': empty['best_score']}).json()
    assert empty['graph']['relations'] == [] and 'threshold' in empty['empty_reason']
    assert best['graph']['relations'][0]['score'] == empty['best_score'] == best['threshold']
    response = post_predict(client, image_path.read_bytes(), threshold=1)
    assert response.headers['Empty-Reason'] == empty['empty_reason']


def test_server_vocabulary_naming_a_file_is_not_read(client, image_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('mine.txt').write_text('private')
    graph = post_predict(client, image_path.read_bytes(), predicates='mine.txt', top=1).json()
    assert graph['relations'][0]['predicate'] == 'mine.txt'


@pytest.mark.parametrize(
    ('content', 'fields', 'cause'),
    [
        (b'text', {}, 'not an image'),
        (make_solid_image('red'), {'objects': ' , '}, 'objects: there are no names'),
        (make_solid_image('red'), {'threshold': 'nan'}, 'threshold'),
        (make_solid_image('red'), {'top': 0}, 'top'),
        (make_solid_image('red'), {'predicate': 'on'}, 'predicate'),
        (b'', {'predicates': ','.join(f'p{i}' for i in range(10_000))}, 'limit of 500'),
        (b'', {'objects': ','.join(f'o{i}' for i in range(2001))}, '--max-objects'),
    ],
    ids=['image', 'objects', 'threshold', 'top', 'unknown field', 'predicates', 'object count'],
)
def test_server_invalid_request_returns_cause(client, content, fields, cause):
    response = post_predict(client, content, **fields)
    assert response.status_code == 422 and cause in response.json()['detail']


def test_server_limits_reject_large_uploads_and_evict_images(inferencer):
    with run_server(inferencer, max_upload_mb=1, max_stored_images=1) as client:
        response = post_predict(client, bytes(1_000_001))
        assert (response.status_code, '1 MB' in response.json()['detail']) == (413, True)
        chunked_body = iter([b' ' * 600_000] * 2)
        assert client.post('/api/scenes/x/graph', content=chunked_body).status_code == 413

        scene_urls = [upload_image(client, make_solid_image(color)) for color in ('red', 'blue')]
        assert [client.get(f'{scene_url}/photo').status_code for scene_url in scene_urls] == [
            404,
            200,
        ]


def test_serve_port_in_use_is_reported(client, capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['serve', '--port', str(client.base_url.port)])
    assert f'cannot listen on 127.0.0.1:{client.base_url.port}' in capsys.readouterr().err
