import json
import subprocess
import sys
import tracemalloc

import pytest

from mmrahp.cli import main
from mmrahp.evaluation.files import evaluate_files


def make_graph(image, *predicates, label='tea cup', **changes):
    objects = [{'label': label, 'box': [0, 0, 9, 9]}, {'label': 'table', 'box': [0, 9, 50, 40]}]
    relations = [{'subject': 0, 'predicate': name, 'object': 1} for name in predicates]
    record = {'image': image, 'width': 64, 'height': 48, 'objects': objects, 'relations': relations}
    return record | changes


GROUND_TRUTH = [make_graph('day/1.jpg', 'on'), make_graph('night/1.jpg', 'next to')]


@pytest.fixture
def write_files(tmp_path):
    def write(predictions, ground_truth=GROUND_TRUTH):
        paths = tmp_path / 'data/ground_truth.jsonl', tmp_path / 'out/predictions.jsonl'
        for path, graphs in zip(paths, (ground_truth, predictions)):
            path.parent.mkdir(exist_ok=True)
            path.write_text(''.join(json.dumps(line) + '\n' for line in graphs))
        return ['evaluate', *map(str, paths)]

    return write


@pytest.fixture
def evaluate(write_files, capsys):
    def run(predictions, *options):
        assert main([*write_files(predictions), '--json', *options]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize('directory', ['', '../data/', '/another/machine/'])
def test_evaluate_moved_paths_and_respelled_names_match(evaluate, caplog, directory):
    predictions = [
        make_graph(f'{directory}night/1.jpg', 'Next_To', label=' Tea_cup'),
        make_graph(f'{directory}day/1.jpg', 'ON'),
    ]
    report = evaluate(predictions)
    header = report['task'], report['split'], report['units']
    assert (report['R@50'], *header) == (100, 'PredCls', 'none', 'percent')
    assert not caplog.records


def test_evaluate_missing_image_scores_zero_and_unknown_image_is_ignored(evaluate, caplog):
    report = evaluate([make_graph('day/1.jpg', 'on'), make_graph('2.jpg', 'on')])
    assert (report['R@50'], report['per_predicate']['next to']['R@50']) == (50, 0)
    assert 'they count as zero' in caplog.text
    assert 'ignored 1 images' in caplog.text


def test_evaluate_different_image_with_same_name_does_not_match(evaluate, tmp_path):
    for path, content in (('data/night/1.jpg', 'one image'), ('out/night/1.jpg', 'another')):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(content)
    assert evaluate(GROUND_TRUTH)['R@50'] == 50


def test_evaluate_predicates_option_sets_classes_of_mean(evaluate):
    predictions = [make_graph('day/1.jpg', 'on'), make_graph('night/1.jpg', 'under', 'next to')]
    assert evaluate(predictions)['mR@50'] == 50
    report = evaluate(predictions, '--predicates', 'on,next to,under,in', '--novel', 'next to,in')
    keys = 'mR@50', 'mR_occurring@50', 'base/mR@50', 'novel/R@50', 'novel/ngR@50', 'mean_over'
    assert [report[key] for key in keys] == [25, 50, 50, 0, 100, 4]


def test_evaluate_train_or_zero_shot_option_adds_zero_shot_recall(evaluate, tmp_path):
    (tmp_path / 'train.jsonl').write_text(json.dumps(make_graph('0.jpg', 'next to')))
    (tmp_path / 'unseen.json').write_text('[["Tea Cup", "next to", "table"], ["x", "y", "z"]]')
    assert evaluate(GROUND_TRUTH[:1], '--train', str(tmp_path / 'train.jsonl'))['zR@50'] == 100
    assert evaluate(GROUND_TRUTH[:1], '--zero-shot', str(tmp_path / 'unseen.json'))['zR@50'] == 0


@pytest.mark.parametrize(
    ('prediction', 'warning'),
    [
        (make_graph('day/1.jpg', 'on', label='tea-cup'), "'tea-cup' is not 'tea cup'"),
        (make_graph('day/1.jpg', '31'), "no predicted class name (such as '31')"),
        (
            make_graph('day/1.jpg', 'on', width=128, height=96),
            'differ in size from the ground truth',
        ),
    ],
)
def test_evaluate_suspicious_prediction_logs_warning(evaluate, caplog, prediction, warning):
    evaluate([prediction])
    assert warning in caplog.text


PARTIALLY_SCORED = make_graph('day/1.jpg', 'on', 'in')
PARTIALLY_SCORED['relations'][0]['score'] = 0.5


@pytest.mark.parametrize(
    ('predictions', 'ground_truth', 'options', 'cause'),
    [
        (
            [make_graph('2.jpg', 'on')],
            GROUND_TRUTH,
            [],
            'no prediction matches a ground-truth image',
        ),
        ([], GROUND_TRUTH, [], 'contains no predictions'),
        ([make_graph('1.jpg', 'on')], GROUND_TRUTH, [], 'include its directory'),
        (GROUND_TRUTH + GROUND_TRUTH, GROUND_TRUTH, [], 'line 3: line 1 also matches'),
        (GROUND_TRUTH, GROUND_TRUTH + GROUND_TRUTH, [], 'is also on line 1'),
        (GROUND_TRUTH, [make_graph('day/1.jpg')], [], 'contains no relation'),
        ([PARTIALLY_SCORED], GROUND_TRUTH, [], 'on every relation, or on none'),
        (GROUND_TRUTH, GROUND_TRUTH, ['--open-images'], 'needs a "score"'),
        (GROUND_TRUTH, GROUND_TRUTH, ['--predicates', 'a,b'], 'none of the predicates'),
        (GROUND_TRUTH, GROUND_TRUTH, ['--novel', 'novel.txt'], 'novel.txt: no such file'),
    ],
)
def test_evaluate_invalid_input_prints_one_line_error(
    write_files, capsys, predictions, ground_truth, options, cause
):
    with pytest.raises(SystemExit, match='2'):
        main([*write_files(predictions, ground_truth), *options])
    out, error = capsys.readouterr()
    assert (out, error.count('\n')) == ('', 1)
    assert cause in error


def test_evaluate_table_and_plot_do_not_import_torch(write_files, tmp_path):
    graphs = [make_graph('1.jpg', r'$\nosuch$'), make_graph('2.jpg', 'on')]
    options = ['--per-predicate', '--plot', str(tmp_path / 'plot.svg'), '--novel', 'on,']
    script = 'import sys, mmrahp.cli as c; c.main(); sys.exit("torch" in sys.modules)'
    command = [sys.executable, '-c', script, *write_files(graphs[:1], graphs), *options]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[:2] == [
        'PredCls, in percent, on 2 images with 2 relations',
        'Split: 1 base / 1 novel predicates',
    ]
    assert lines[4].split()[:4] == ['R', '50.00', '50.00', '50.00']
    assert lines[-1].split() == ['0.00', '0.00', '0.00', '1', 'on', '(novel)']
    assert r'$\nosuch$' in (tmp_path / 'plot.svg').read_text()


def add_scores(record):
    return record | {'relations': [r | {'score': 0.5} for r in record['relations']]}


def test_evaluate_one_predicate_per_pair_omits_unsupported_metrics(evaluate):
    # A repeated triplet is no second predicate.
    predictions = [make_graph('day/1.jpg', 'on', 'on'), make_graph('night/1.jpg', 'on')]
    report = evaluate(map(add_scores, predictions), '--open-images', '--novel', 'next to,')
    assert report['R@50'] == 50
    assert not [
        key
        for key in report
        if 'ngR' in key or 'ngmR' in key or 'wmAP' in key or key == 'score_wtd'
    ]
    assert '--predicates-per-pair' in report['notes'][0] and 'Open Images' in report['notes'][1]

    predictions[1] = make_graph('night/1.jpg', 'on', 'next to')
    report = evaluate(
        map(add_scores, predictions), '--open-images', '--predicates', 'on,next to,in'
    )
    assert (report['R@50'], report['ngR@50'], report['pooled_R@50']) == (50, 100, 100)
    assert 'at most 2 predicates per pair' in report['notes'][0]
    assert 'no image ranks more than 1 of its pairs' in report['notes'][1]


def test_evaluate_empty_predictions_and_groups_are_noted(evaluate):
    report = evaluate([make_graph('day/1.jpg')], '--predicates', 'on,next to,in', '--novel', 'in,')
    assert report['notes'] == [
        'No novel/R: no ground-truth relation has a novel predicate.',
        'The predictions contain no relation; check their threshold and vocabulary.',
    ]


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        ([], '100.00   mean recall over the 2 predicates of the ground truth\n'),
        (
            ['--predicates', 'on,next to,in,at'],
            '50.00   mean recall over the 4 predicates of --predicates, with 0 for the 2 absent\n',
        ),
    ],
)
def test_evaluate_table_names_the_predicates_of_the_mean(write_files, capsys, options, expected):
    main([*write_files(GROUND_TRUTH), *options])
    assert expected in capsys.readouterr().out


def test_evaluate_many_objects_need_little_memory(write_files):
    objects = [{'label': 'cell', 'box': [20 * i, 0, 20 * i + 9, 9]} for i in range(12_000)]
    relations = [{'subject': i, 'predicate': 'on', 'object': i + 1} for i in range(0, 11_999, 60)]
    graphs = [add_scores({'image': 'a.jpg', 'objects': objects, 'relations': relations})]
    tracemalloc.start()
    try:
        report = evaluate_files(*write_files(graphs, graphs)[1:])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.metrics['R@100'] == 50 and peak_bytes < 50e6


def test_evaluate_unrecorded_plot_is_rejected_before_scoring(write_files, tmp_path, capsys):
    (tmp_path / 'figure.svg').write_text('user data')
    with pytest.raises(SystemExit, match='2'):
        main([*write_files(GROUND_TRUTH), '--plot', str(tmp_path / 'figure.svg')])
    assert capsys.readouterr().out == '' and (tmp_path / 'figure.svg').read_text() == 'user data'


def test_evaluate_coco_ground_truth_is_scored(write_files, tmp_path, capsys):
    _, ground_truth, predictions = write_files([make_graph('day/1.jpg', 'on')])
    main(['convert', ground_truth, '--to', 'coco', '--out', str(tmp_path / 'coco.json')])
    main(['evaluate', str(tmp_path / 'coco.json'), predictions, '--json'])
    assert json.loads(capsys.readouterr().out)['R@50'] == 50
