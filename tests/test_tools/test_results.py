"""`tools/results.py`, and the calibration error that it reports."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mmrahp.evaluation.classification import EXAMPLE_DTYPE, compute_calibration_error
from mmrahp.evaluation.files import evaluate_files
from mmrahp.structures.jsonl import read_graphs, write_graphs

TOOLS_DIRECTORY = Path(__file__).resolve().parents[2] / 'tools'


def test_calibration_error_weights_each_bin_by_its_size():
    examples = np.zeros(5, EXAMPLE_DTYPE)
    examples['score'] = [0.25, 0.25, 0.25, 1.0, np.nan]
    examples['is_positive'] = [True, False, False, False, False]
    assert compute_calibration_error(examples) == pytest.approx(100 * (0.25 + 1 + 0) / 5)
    assert np.isnan(compute_calibration_error(examples[:0]))


def test_summary_row_equals_evaluate(inferencer, sample_dataset, tmp_path, monkeypatch, capsys):
    directory = tmp_path / 'vsr'
    directory.mkdir()
    graphs = list(read_graphs(sample_dataset / 'val.jsonl'))[:3]
    for graph in graphs:
        template, count = graph.relations[0], len(graph.objects)
        pairs = [(i, j) for i in range(count) for j in range(count) if i != j]
        triplets = [replace(template, subject=i, predicate='on', object=j) for i, j in pairs]
        graph.relations, graph.negative_relations = triplets[::2], triplets[1::2]
    write_graphs(directory / 'val.jsonl', graphs)
    (directory / 'predicates.json').write_text(json.dumps(['on', 'near']))
    options = dict(predicates='on', top=99)
    predictions = [inferencer(graph.image, boxes=graph.objects, **options) for graph in graphs]
    write_graphs(tmp_path / 'predictions.jsonl', predictions)
    expected = evaluate_files(directory / 'val.jsonl', tmp_path / 'predictions.jsonl').metrics

    monkeypatch.syspath_prepend(TOOLS_DIRECTORY)
    main = runpy.run_path(str(TOOLS_DIRECTORY / 'results.py'))['main']
    main(['owlvit_vrd', '--rows', 'vsr', '--data-root', str(tmp_path)])
    *prefix, value = capsys.readouterr().out.splitlines()[2].strip('| ').split()
    assert ' '.join(prefix) == 'VSR | 3 | input boxes | mAUC'
    # The feature cache stores half precision, which can swap near-ties.
    assert float(value) == pytest.approx(expected['mAUC'], abs=0.7)
