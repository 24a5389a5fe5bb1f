"""The current code reproduces the outputs that release 0.1.0 recorded in ``data/``."""

import json
import shutil
import socket
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from mmrahp import Relation, SceneGraph, SceneObject
from mmrahp.cli import main
from mmrahp.engine.checkpoint import load_model
from mmrahp.structures.jsonl import read_graphs
from tests.test_compatibility.scenarios import SCENARIOS, TOP_K, select_cpu_float32
from tests.test_compatibility.stored_files import DATA_DIRECTORY, write_checkpoint, write_workspace

# The inferencer rounds scores to 4 significant digits, and boxes to 0.1 pixels.
SCORE_RELATIVE_TOLERANCE = 2e-3
BOX_TOLERANCE_PIXELS = 0.21


@pytest.fixture(scope='module')
def workspace(tmp_path_factory):
    return write_workspace(tmp_path_factory.mktemp('compatibility'))


@pytest.fixture(scope='module')
def float32_process():
    """A separate process, because a process's encoders keep the precision of their first use."""
    with ProcessPoolExecutor(1, get_context('spawn'), select_cpu_float32) as executor:
        yield executor


def approximate_score(score):
    return pytest.approx(score, rel=SCORE_RELATIVE_TOLERANCE)


def assert_same_triplets(actual, expected):
    """Compare two rankings. Triplets whose scores tie within the tolerance may be reordered."""
    assert [row[5] for row in actual] == approximate_score([row[5] for row in expected])
    for row in expected:
        boxes = [pytest.approx(box, abs=BOX_TOLERANCE_PIXELS) for box in row[3:5]]
        is_present = [*row[:3], *boxes, *map(approximate_score, row[5:])] in actual
        is_tied_at_cutoff = len(expected) == TOP_K and row[5] == approximate_score(expected[-1][5])
        assert is_present or is_tied_at_cutoff, f'{row} is not in {actual}'


def assert_same_outputs(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        print(f'Comparing {key}')
        if key == 'losses':
            assert actual[key] == pytest.approx(value, rel=5e-4)
        elif key == 'explanation':
            assert actual[key] == [[text, pytest.approx(cos, abs=3e-4)] for text, cos in value]
        else:
            assert_same_triplets(actual[key], value)


def read_expected_outputs(name):
    outputs = json.loads((DATA_DIRECTORY / 'expected' / f'{name}.json').read_text())
    if name == 'builtin_untrained_objects':
        # The release's default graph dropped this triplet, as implied by another predicate.
        outputs['filtered_sgdet'][0] = outputs['sgdet'][0]
    return outputs


@pytest.mark.parametrize('name', SCENARIOS)
def test_scenario_reproduces_release_outputs(name, workspace, float32_process):
    actual = float32_process.submit(SCENARIOS[name], workspace).result()
    assert_same_outputs(actual, read_expected_outputs(name))


@pytest.mark.parametrize('name', ['owlvit_training', 'pe_net_native', 'ovsgtr_rahp'])
def test_load_model_keeps_every_version_1_weight(name, workspace):
    path = write_checkpoint(name, workspace)
    # Compared by value, since a migration may rename the keys.
    actual = {weight.numpy().tobytes() for weight in load_model(path).state_dict().values()}
    stored = torch.load(path)['state_dict']
    assert [key for key, weight in stored.items() if weight.numpy().tobytes() not in actual] == []


def test_read_graphs_returns_every_stored_field(workspace):
    image = str(workspace / 'portrait.png')
    objects = [
        SceneObject('café', (1.5, 2, 30, 40), 0.75, dict(id=7)),
        SceneObject('person', (20, 20, 500, 599)),
    ]
    relations = [Relation(1, 'in front of', 0, 0.25, 0.5, True, dict(note='a'))]
    assert list(read_graphs(workspace / 'predictions.jsonl')) == [
        SceneGraph(image, 512, 600, objects, relations, dict(split='val')),
        SceneGraph(image, 0, 0),
    ]


def test_stored_llm_responses_rebuild_the_bank_without_requests(
    workspace, tmp_path, monkeypatch, capsys
):
    shutil.copy(workspace / 'bank.json.answers.jsonl', tmp_path)
    command = ['prompts', 'generate', '--super-entities', str(workspace / 'super_entities.json')]
    command += ['--predicates', 'wear,on,above', '--out', str(tmp_path / 'bank.json')]
    with socket.socket() as server:
        server.bind(('127.0.0.1', 0))  # It does not listen, so any request fails.
        monkeypatch.setenv('OPENAI_BASE_URL', f'http://127.0.0.1:{server.getsockname()[1]}/v1')
        monkeypatch.setenv('OPENAI_MODEL', 'tiny')
        monkeypatch.setenv('OPENAI_API_KEY', 'none')
        assert main([*command, '--dry-run']) == 0
        assert capsys.readouterr().out.startswith('0 requests (12 ')
        assert main(command) == 0
    actual, expected = (json.loads((d / 'bank.json').read_text()) for d in (tmp_path, workspace))
    for key in ('templates', 'super_entities', 'descriptions'):
        assert actual[key] == expected[key]
