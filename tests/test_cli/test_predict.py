import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import networkx
import pytest
from PIL import Image

from mmrahp.cli import main

OPTIONS = [
    '--objects',
    'person,hat,jacket,flag,camera',
    '--predicates',
    'on,wear,near',
    '--top',
    '5',
]


@pytest.fixture
def images(sample_images, tmp_path, monkeypatch):
    """Change to a directory whose `images/` has 0.jpg (512x600), 1.jpg and 2.jpg, of people."""
    monkeypatch.chdir(tmp_path)
    Path('images').mkdir()
    for index, name in enumerate(['officer', 'cameraman', 'astronaut']):
        shutil.copy(sample_images / f'{name}.jpg', f'images/{index}.jpg')
    return sorted(Path('images').iterdir())


@pytest.fixture(scope='module')
def feature_cache():
    return {}


@pytest.fixture
def predict(inferencer, images, feature_cache, monkeypatch, capsys):
    """Run the command in this process, with the loaded model and memoized image features."""
    extract_features = inferencer.model.extract_features

    def extract_once(image):
        key = image.shape, image.cpu().numpy().tobytes()
        if key not in feature_cache:
            [feature_cache[key]] = extract_features([image])
        return feature_cache[key]

    monkeypatch.setattr(
        inferencer.model, 'extract_features', lambda batch, _task: list(map(extract_once, batch))
    )
    monkeypatch.setattr('mmrahp.apis.inferencer.SceneGraphInferencer', lambda *_, **__: inferencer)

    def run_command(*arguments):
        try:
            status = main(['predict', *OPTIONS, *map(str, arguments)])
        except SystemExit as system_exit:
            status = system_exit.code
        out, err = capsys.readouterr()
        # Whether progress is shown depends on the cache and on the machine's load.
        messages = re.sub(r'\r[^\r\n]*%\|[^\r\n]*\n*', '', err)
        return status, [json.loads(line) for line in out.splitlines()], messages

    return run_command


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text(encoding='utf-8').splitlines()]


def write_boxes(*records):
    Path('boxes.jsonl').write_text(''.join(json.dumps(record) + '\n' for record in records))


def make_record(*boxes, image='images/0.jpg', **extra):
    return {'image': image, 'objects': [{'label': 'Person', 'box': box} for box in boxes], **extra}


def test_predict_one_image_matches_python_api(predict, images, inferencer):
    status, [graph], err = predict(images[0])
    expected = inferencer(images[0].absolute(), objects=OPTIONS[1], predicates=OPTIONS[3], top=5)
    assert (status, err, len(graph['relations'])) == (0, '', 5)
    assert graph == expected.to_dict()
    assert {'person', 'hat'} <= {item['label'] for item in graph['objects']}


def test_predict_directory_writes_relative_paths_and_unique_visualizations(predict, images):
    Path('images/été 2').mkdir()
    shutil.move(images[1], 'images/été 2/0.jpg')
    Image.new('RGB', (1, 1)).save('images/0.PNG')
    images[2].rename('images/notes.txt')

    for _ in range(2):  # The second run must not read the visualizations as inputs.
        assert predict('images', '--out', 'out/g.jsonl', '--draw', 'images') == (0, [], '')
        assert [graph['image'] for graph in read_records('out/g.jsonl')] == [
            '../images/0.PNG',
            '../images/0.jpg',
            '../images/été 2/0.jpg',
        ]
    visualizations = sorted(Path('images').rglob('*.graph.jpg'))
    assert [str(path) for path in visualizations] == [
        'images/0-2.graph.jpg',
        'images/0.graph.jpg',
        'images/été 2/0.graph.jpg',
    ]
    assert len({Image.open(path).tobytes() for path in visualizations}) == 3


def test_predict_rotated_large_image_gives_upright_full_size_boxes(predict, images):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = Image.open(images[0]).resize((2560, 3000)).transpose(Image.Transpose.ROTATE_90)
    large.save('large.jpg', exif=exif, quality=95)

    _, (small, large), _ = predict(images[0], 'large.jpg')
    assert (large['width'], large['height']) == (5 * small['width'], 5 * small['height'])
    best = max(small['objects'], key=lambda item: item['score'])
    same_class_boxes = [item['box'] for item in large['objects'] if item['label'] == best['label']]
    assert pytest.approx([5 * value for value in best['box']], abs=150) in same_class_boxes


def test_predict_unreadable_images_are_reported_and_skipped(predict, images):
    images[0].write_bytes(images[0].read_bytes()[:5000])
    images[2].write_bytes(b'')
    status, graphs, err = predict('missing.jpg', 'images')
    assert (status, [Path(graph['image']).name for graph in graphs]) == (1, ['1.jpg'])
    missing, truncated, empty, summary = err.splitlines()
    assert 'missing.jpg: No such file' in missing
    assert re.search(r'0.jpg: .*truncated', truncated)
    assert '2.jpg: the file is empty' in empty
    assert '3 images were skipped' in summary


def test_predict_batch_with_unreadable_image_keeps_order(predict, images, inferencer, monkeypatch):
    Path('images/1a.jpg').write_text('not an image')
    unbatched = predict('images')
    spy = Mock(wraps=inferencer.extract_features)
    monkeypatch.setattr(type(inferencer.model), 'batch_size', 3)
    monkeypatch.setattr(inferencer, 'extract_features', spy)
    assert predict('images') == unbatched
    assert [len(call_args.args[0]) for call_args in spy.call_args_list] == [2, 1]
    assert (unbatched[0], [len(graph['relations']) for graph in unbatched[1]]) == (1, [5, 5, 5])


def test_predict_input_boxes_are_kept_and_clipped(predict):
    two_boxes = make_record([-5, 10, 200, 9000], [220, 330, 310, 590], id=7)
    write_boxes(two_boxes, make_record([1, 2, 30, 40]), make_record())
    status, (two_boxes, one_box, no_boxes), _ = predict('boxes.jsonl')
    assert (status, two_boxes['id'], two_boxes['width'], two_boxes['height']) == (0, 7, 512, 600)
    assert [(item['label'], item['box']) for item in two_boxes['objects']] == [
        ('Person', [0, 10, 200, 600]),
        ('Person', [220, 330, 310, 590]),
    ]
    assert {(r['subject'], r['object']) for r in two_boxes['relations']} == {(0, 1), (1, 0)}
    assert (len(one_box['objects']), one_box['relations']) == (1, [])
    assert (no_boxes['objects'], no_boxes['relations']) == ([], [])


@pytest.mark.parametrize(
    ('record', 'status', 'cause'),
    [
        (make_record([50, 50, 10, 90]), 2, 'inverted'),
        (make_record([0.1, 0.1, 0.5, 0.9]), 2, 'normalized'),
        (make_record([1, 2, 'x', 4]), 2, 'four numbers'),
        (make_record(image=None), 2, '"image" is missing'),
        (make_record([900, 10, 950, 90]), 1, 'entirely outside'),
        (make_record([1, 2, 30, 40], width=640, height=480), 1, '512x600 when upright'),
        (make_record(*[[1, 2, 30, 40]] * 2000), 1, 'limit'),
    ],
)
def test_predict_invalid_boxes_report_line_and_cause(predict, record, status, cause):
    write_boxes(record, make_record())
    actual_status, graphs, err = predict('boxes.jsonl')
    assert (actual_status, len(graphs)) == (status, 2 - status)
    assert 'boxes.jsonl, line 1' in err and cause in err and err.count('\n') == 1


def test_predict_respelled_vocabulary_changes_only_labels(predict, images):
    Path('v.txt').write_bytes('\ufeffON \r\n\r\nNext_To\r\non\r\n'.encode())
    _, [plain], _ = predict(images[0], '--objects', 'person,hat', '--predicates', 'on,next to')
    _, [respelled], _ = predict(images[0], '--objects', 'Person, HAT', '--predicates', 'v.txt')
    spellings = {'person': 'Person', 'hat': 'HAT', 'on': 'ON', 'next to': 'Next_To'}
    assert plain['relations']
    assert respelled['objects'] == [o | {'label': spellings[o['label']]} for o in plain['objects']]
    assert respelled['relations'] == [
        r | {'predicate': spellings[r['predicate']]} for r in plain['relations']
    ]


def test_predict_explain_adds_prompts_and_threshold_filters(predict, images):
    _, [graph], _ = predict(images[0], '--explain')
    scores = [relation['score'] for relation in graph['relations']]
    assert len(scores) == 5 and scores == sorted(scores, reverse=True)
    assert all(relation['region_prompts'][0]['description'] for relation in graph['relations'])
    _, [fewer], _ = predict(images[0], '--threshold', (scores[1] + scores[2]) / 2)
    assert [relation['score'] for relation in fewer['relations']] == scores[:2]


@pytest.mark.parametrize(
    'arguments',
    [
        ['boxes.jsonl', '--out', './boxes.jsonl'],
        ['boxes.jsonl', '--out', 'link.jsonl', '--resume'],
        ['images/0.jpg', '--out', 'images/1.jpg'],
        ['images/0.jpg', '--objects', 'v.txt', '--out', 'v.txt'],
        ['images/0.jpg', '--out', 'v.txt', '--resume'],
        ['images/0.jpg', 'images/0.graph.jpg', '--draw', 'images'],
        ['images/0.jpg', '--objects', 'w.txt', '--out', 'boxes.jsonl'],
        ['missing.jpg', '--out', 'boxes.jsonl'],
    ],
    ids=' '.join,
)
def test_predict_conflicting_output_modifies_no_file(predict, images, arguments):
    write_boxes(make_record())
    Path('link.jsonl').symlink_to('boxes.jsonl')
    Path('v.txt').write_text('dog')
    shutil.copy(images[0], 'images/0.graph.jpg')

    def read_files():
        return {path: path.read_bytes() for path in Path().rglob('*') if path.is_file()}

    before = read_files()
    status, _, err = predict(*arguments)
    assert status != 0 and err.count('\n') == 1
    assert read_files() == before


def test_resume_truncated_output_appends_only_missing_lines(predict, images):
    write_boxes(*(make_record([0, 0, 50, 50], [9, 9, 99, side]) for side in (100, 600)))
    inputs = [images[1], 'boxes.jsonl']
    predict(*inputs, '--out', 'complete.jsonl')
    complete = Path('complete.jsonl').read_bytes()
    assert [bool(record['relations']) for record in read_records('complete.jsonl')] == [True] * 3
    Path('partial.jsonl').write_bytes(complete[:-30])
    images[1].write_bytes(b'')  # Reading it again would fail.

    assert predict(*inputs, '--out', 'partial.jsonl', '--resume') == (0, [], '')
    assert Path('partial.jsonl').read_bytes() == complete

    status, _, err = predict(images[2], '--out', 'partial.jsonl', '--resume', '--top', '9')
    assert status == 2 and 'another --top' in err


def test_resume_killed_run_on_two_ranks_equals_uninterrupted_run(images):
    for index in range(3, 11):  # Enough for several gather calls.
        shutil.copy(images[index % 3], f'images/{index}.jpg')
    # The thread count changes the summation order, and torchrun gives each process one.
    env = os.environ | {'OMP_NUM_THREADS': '1', 'MKL_NUM_THREADS': '1'}
    command = ['-m', 'mmrahp', 'predict', 'images', *OPTIONS, '--model', 'fast', '--out']
    complete = subprocess.run([sys.executable, *command, 'complete'], env=env, capture_output=True)
    assert (complete.returncode, complete.stdout) == (0, b'')

    out = Path('resumed')
    with subprocess.Popen([sys.executable, *command, out], env=env) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(read_records(out)) < 11

    resume = [*command, out, '--resume']
    torchrun = ['-m', 'torch.distributed.run', '--standalone', '--local-addr', '127.0.0.1']
    subprocess.run([sys.executable, *torchrun, '--nproc-per-node=2', *resume], env=env, check=True)
    assert out.read_bytes() == Path('complete').read_bytes()
    assert [len(record['relations']) for record in read_records(out)] == [5] * 11


@pytest.mark.parametrize('arguments', [['a.jpg', '--top', '0'], ['missing.jpg'], ['--help']])
def test_predict_help_or_invalid_argument_does_not_import_torch(arguments, tmp_path):
    command = [sys.executable, '-X', 'importtime', '-m', 'mmrahp', 'predict', *arguments]
    err = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    assert 'mmrahp.cli' in err and 'torch' not in err and 'Traceback' not in err


def test_predict_with_filter_applies_it_before_top(predict, images):
    _, [unfiltered], _ = predict(images[0], '--top', 2000)
    labels = [item['label'] for item in unfiltered['objects']]
    expected = [r['score'] for r in unfiltered['relations'] if labels[r['subject']] == 'hat'][:2]
    _, [graph], _ = predict(images[0], '--top', 2, '--filter-subject', 'Hat')
    assert [relation['score'] for relation in graph['relations']] == expected
    assert expected[-1] < unfiltered['relations'][1]['score']
    status, _, errors = predict(images[0], '--filter-subject', 'zebra')
    assert status == 2 and "the subject filter 'zebra' is not in the vocabulary" in errors


def test_predict_with_suffix_writes_csv_and_graphml_of_the_same_graphs(predict, images):
    _, graphs, _ = predict('images')
    expected = [relation['score'] for graph in graphs for relation in graph['relations']]
    assert predict('images', '--out', 'a.csv')[0] == predict('images', '--out', 'a.graphml')[0] == 0
    with open('a.csv', encoding='utf-8-sig') as file:
        assert [float(row['score']) for row in csv.DictReader(file)] == expected
    edges = networkx.read_graphml('a.graphml').edges(data='score')
    assert sorted(score for *_, score in edges) == sorted(expected)
    assert sorted(os.listdir()) == ['a.csv', 'a.graphml', 'images']
    assert '--resume needs JSON Lines' in predict('images', '--out', 'a.csv', '--resume')[2]


def test_predict_with_images_and_video_skips_the_video(predict, images):
    status, graphs, errors = predict(images[0], 'clip.mp4')
    assert (status, len(graphs)) == (1, 1) and 'clip.mp4: is a video' in errors
