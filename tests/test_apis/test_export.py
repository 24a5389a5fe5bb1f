import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from mmrahp import SceneGraphInferencer
from mmrahp.cli import main
from mmrahp.registry import ENCODERS
from mmrahp.structures.photos import load_image

EXAMPLE = Path(__file__).resolve().parents[2] / 'examples' / 'run_onnx.py'
OWN_VOCABULARY = {
    'objects': 'person,Bike,shirt,truck,zebra',
    'predicates': 'riding,wear,leaning on',
}


def load_float32_inferencer(model):
    """An export must equal the model in float32."""
    inferencer = SceneGraphInferencer(model, 'cpu')
    generator = inferencer.model
    generator.detector.precision = 'float32'
    if hasattr(generator.encoder, 'extract_tokens'):
        cfg = {**generator.encoder.cfg, 'precision': 'float32', 'device': torch.device('cpu')}
        generator.encoder = generator.relation_head.encoder = ENCODERS.build(cfg)
    return inferencer


@pytest.fixture(scope='module')
def images(sample_images):
    large = load_image(sample_images / 'motorcycle.jpg').resize((1500, 900))
    return [load_image(sample_images / 'astronaut.jpg'), large, large.resize((768, 768))]


def export(path, **arguments):
    options = [part for key, value in arguments.items() for part in (f'--{key}', value)]
    assert main(['export', '--out', str(path), *options]) == 0
    return onnxruntime.InferenceSession(path)


def assert_same_triplets(session, image, graph, tolerances=(3e-3, 0.02)):
    """Return how many objects the export found.

    Args:
        graph: The best relations, with any number of predicates for each pair.
        tolerances: For the scores and the predicate scores. The defaults allow for the few resized
            pixels that the two libraries round differently.
    """
    boxes, labels, _, pairs, predicates, scores, own = session.run(None, {'photo': np.array(image)})
    metadata = session.get_modelmeta().custom_metadata_map
    objects, names = (np.array(json.loads(metadata[key])) for key in ('objects', 'predicates'))
    assert len(pairs) == len(boxes) * (len(boxes) - 1) and graph.relations
    by_pair = defaultdict(list)
    for relation in graph.relations:
        by_pair[relation.subject, relation.object].append(relation)
    expected = [relations[0].score for relations in by_pair.values()]
    assert scores[: len(expected)] == pytest.approx(expected, abs=tolerances[0])
    for pair, relations in by_pair.items():
        endpoints = [graph.objects[index] for index in pair]
        is_near = (np.abs(boxes[pairs] - [end.box for end in endpoints]) < 2).all(axis=(1, 2))
        is_named = (objects[labels[pairs]] == [end.label for end in endpoints]).all(axis=1)
        [row] = np.flatnonzero(is_near & is_named)
        best_score = pytest.approx(relations[0].predicate_score, abs=tolerances[1])
        ties = [r.predicate for r in relations if r.predicate_score == best_score]
        assert own[row] == best_score and names[predicates[row]] in ties
    return len(boxes)


def test_export_default_model_equals_inferencer(images, tmp_path):
    session, inferencer = export(tmp_path / 'model.onnx'), load_float32_inferencer(None)
    for image in images[:2]:
        graph = inferencer(image, top=5000, predicates_per_pair=3)
        pairs = [*dict.fromkeys((r.subject, r.object) for r in graph.relations)][:10]
        graph.relations = [r for r in graph.relations if (r.subject, r.object) in pairs]
        assert assert_same_triplets(session, image, graph, (0.01, 0.02)) > 15


def test_export_custom_vocabulary_runs_in_example(images, tmp_path, monkeypatch):
    # With few candidates, suppression leaves a count that differs from image to image.
    monkeypatch.setattr('mmrahp.models.detectors.owlvit_adapter.NMS_CANDIDATE_COUNT', 10)
    session = export(tmp_path / 'model.onnx', model='owlvit_vrd', **OWN_VOCABULARY)
    inferencer = load_float32_inferencer('owlvit_vrd')
    graphs = [inferencer(image, **OWN_VOCABULARY, top=5) for image in images]
    assert max(assert_same_triplets(session, *both) for both in zip(images[:2], graphs)) <= 10
    # An image of 768 x 768 pixels needs no resizing.
    assert_same_triplets(session, images[2], graphs[2], (2e-4, 2e-4))

    images[0].save(tmp_path / 'a.png')
    command = [sys.executable, '-X', 'importtime', EXAMPLE, 'model.onnx', 'a.png']
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    score, _, predicate, _ = done.stdout.splitlines()[0].split('\t')
    best = graphs[0].relations[0]
    assert (float(score), predicate) == (pytest.approx(best.score, abs=4e-3), best.predicate)
    assert 'onnxruntime' in done.stderr and ' torch' not in done.stderr


def test_export_non_onnx_output_is_rejected(capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['export', '--model', 'mine.pth', '--out', 'mine.pth'])
    assert 'must end in .onnx' in capsys.readouterr().err
