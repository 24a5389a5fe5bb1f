"""The builtin ``siglip_corpus``, and training its config on a small corpus."""

import shutil
from dataclasses import replace

import pytest
import torch
from mmengine.config import Config

from mmrahp import SceneGraphInferencer, SceneObject
from mmrahp.encoders.precomputed import PRECOMPUTED_PATH, read_precomputed_texts
from mmrahp.encoders.siglip import SigLIP2
from mmrahp.engine.runner import Runner
from mmrahp.models.whitening import Whitening
from mmrahp.structures.jsonl import read_graphs
from mmrahp.utils.resources import configs_dir, list_builtin_models

BOXES = [SceneObject('woman', (20, 22, 512, 600)), SceneObject('hat', (156, 22, 373, 168))]


@pytest.fixture(scope='module')
def model():
    return SceneGraphInferencer('siglip_corpus')


@pytest.fixture(scope='module')
def scene(model, sample_images):
    return model.extract_features([sample_images / 'officer.jpg'], 'predcls')[0]


def get_scores(model, scene, predicates):
    graph = model.describe(scene, None, predicates, 99, boxes=BOXES, predicates_per_pair=99)
    return {r.predicate: r.score for r in graph.relations if r.subject == 0}


def test_builtin_files_are_under_8_mb():
    paths = list_builtin_models()['siglip_corpus'], PRECOMPUTED_PATH
    assert sum(path.stat().st_size for path in paths) < 8e6


def test_default_vocabulary_encodes_no_text(scene, monkeypatch):
    monkeypatch.setattr('mmrahp.encoders.siglip.encode_cached_texts', None)
    # Its features lack the detector's, which are then extracted on demand.
    graph = SceneGraphInferencer('siglip_corpus').describe(scene)
    assert ('person', 'wearing', 'hat') in graph.triplets()


def test_precomputed_texts_equal_the_encoder():
    encoder = SigLIP2(torch.device('cpu'))
    texts, stored = zip(*list(read_precomputed_texts(encoder.name).items())[::300])
    expected = encoder._compute_text_embeddings(list(texts), truncate=False)
    torch.testing.assert_close(torch.stack(stored), expected, atol=5e-4, rtol=0)


def test_score_is_independent_of_inflection_and_other_predicates(model, scene):
    expected = get_scores(model, scene, ['wearing', 'juggling'])
    actual = get_scores(model, scene, ['riding', 'Wears', 'juggling', 'on'])
    assert actual['Wears'] == pytest.approx(expected['wearing'], rel=2e-3)
    assert actual['juggling'] == pytest.approx(expected['juggling'], rel=2e-3)
    assert actual['Wears'] > 10 * max(actual['riding'], actual['juggling'])


def test_score_depends_on_pixels(model, scene, sample_images):
    [other] = model.extract_features([sample_images / 'coffee.jpg'], 'predcls')
    shuffled = get_scores(model, replace(scene, features=other.features), ['wearing'])
    assert shuffled['wearing'] < 0.9 * get_scores(model, scene, ['wearing'])['wearing']


def test_whitening_scales_variances_by_their_square_root():
    samples = torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0))
    samples = samples * torch.tensor([1.0, 9.0, 0.1]) + 5
    whitening = Whitening(3, 2)
    whitening.fit(samples)
    assert whitening(samples).var(dim=0).tolist() == pytest.approx([1.8, 0.2], rel=0.05)


def test_training_overfits_small_corpus(sample_dataset, tmp_path):
    root = shutil.copytree(sample_dataset, tmp_path / 'corpus')
    (root / 'text.csv').write_text('subject,predicate,object,count\nperson,wearing,hat,3\n')
    cfg = Config.fromfile(configs_dir() / 'rahp' / 'siglip_corpus.py')
    boxed = dict(ann_file='train.jsonl', batch_size=32, exhaustive=True)
    sources = dict(vrd=boxed, factual=dict(ann_file='text.csv', batch_size=2))
    cfg.train_dataloader.dataset = dict(type='RelationCorpus', data_root=str(root), sources=sources)
    cfg.model.sources = {name: cfg.model.sources[name] for name in sources}
    cfg.work_dir = str(tmp_path / 'work')
    cfg.train_cfg.max_iters = 150
    Runner.for_training(cfg).train()

    inferencer = SceneGraphInferencer(tmp_path / 'work' / 'iter_150.pth')
    inferencer.model.cache_tokens = True
    expected, actual = [], []
    for graph in read_graphs(root / 'train.jsonl'):
        names, top = root / 'predicates.txt', len(graph.relations)
        predicted = inferencer(graph.image, None, names, top, boxes=graph.objects)
        for triplets, source in ((expected, graph), (actual, predicted)):
            triplets += [(graph.image, r.subject, r.predicate, r.object) for r in source.relations]
    assert len(set(expected) & set(actual)) >= 0.8 * len(expected) > 15
