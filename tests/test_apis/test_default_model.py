"""The public interfaces on the default model. No test depends on its exact scores."""

from dataclasses import replace

import pytest

from mmrahp import SceneGraphInferencer, SceneObject
from mmrahp.apis.model_names import get_checkpoint_path
from mmrahp.prompts.bank_file import BankContent

BOXES = [SceneObject('woman', (20, 22, 512, 600)), SceneObject('cap', (156, 22, 373, 168))]


@pytest.fixture(scope='module')
def scene(default_inferencer, sample_images):
    return default_inferencer.look(sample_images / 'officer.jpg')


def test_model_names_select_their_weights():
    names = [get_checkpoint_path(model).stem for model in (None, 'fast', 'owlvit_vrd')]
    assert names == ['siglip_corpus', 'owlvit_vrd', 'owlvit_vrd']


def test_image_features_are_cached_only_on_request(default_inferencer, sample_images, monkeypatch):
    calls = []
    for target in ('generators.region.extract_cached_tokens', 'detectors.owlvit.cached_patches'):
        monkeypatch.setattr(f'mmrahp.models.{target}', lambda *_, name=target: calls.append(name))
    default_inferencer.look(sample_images / 'cat.jpg')
    assert calls == []
    cached = SceneGraphInferencer()
    cached.model.set_feature_caching(True)
    cached.look(sample_images / 'cat.jpg')
    assert len(set(calls)) == 2


def test_explain_stored_graph_equals_predicted_graph(default_inferencer, scene):
    graph = default_inferencer.describe(scene, boxes=BOXES, top=1)
    expected = default_inferencer.explain(scene, graph, 0)
    actual = default_inferencer.explain(scene, replace(graph, evidence=None), 0)
    assert expected and dict(actual) == pytest.approx(dict(expected), abs=1e-4)
    assert all(-1 <= cosine <= 1 for _, cosine in expected)


def test_bank_file_is_scored_and_explained(scene, tmp_path, caplog):
    texts = ['a cap on top of her head', 'a brim above her eyes']
    super_entities = {'human': ['woman'], 'headwear': ['cap']}
    descriptions = {('human', 'sporting', 'headwear'): texts}
    BankContent(super_entities, ['sporting'], descriptions, {}).write(tmp_path / 'bank.json')
    inferencer = SceneGraphInferencer(bank=tmp_path / 'bank.json')
    graph = inferencer.describe(scene, boxes=BOXES, top=2)
    index = graph.triplets().index(('woman', 'sporting', 'cap'))
    assert 0 < graph.relations[index].score < 1 and 'no region descriptions' not in caplog.text
    assert {text for text, _ in inferencer.explain(scene, graph, index)} == set(texts)
