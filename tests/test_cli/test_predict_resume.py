"""`mmrahp predict` with existing outputs, on the default model and one image."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data

from mmrahp.apis.batch import Settings
from mmrahp.apis.batch.output import OutputFile
from mmrahp.apis.batch.resume import StoredOutput
from mmrahp.apis.batch.stages import Stages
from mmrahp.cli import main
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.structures.jsonl import serialize_graph
from mmrahp.utils.outputs import OutputGuard
from tests.test_models.tiny_detectors import write_detector

IMAGE = get_sample_data('grace_hopper.jpg', asfileobj=False)
OPTIONS = ['--objects', 'person,hat', '--predicates', 'wear,on', '--top', '2']
OUTPUT = Path('out.jsonl')
PERSON, HAT = [0, 20, 512, 9000], [140, 20, 380, 180]


@pytest.fixture(scope='module')
def features(inferencer):
    return inferencer.look(IMAGE).features


@pytest.fixture
def predict(inferencer, features, tmp_path, monkeypatch, capsys):
    """Run the command in this process. Every image is a copy of one, whose features are reused."""
    (tmp_path / 'work').mkdir()
    monkeypatch.chdir(tmp_path / 'work')
    for name in ('a.jpg', 'b.jpg'):
        shutil.copy(IMAGE, name)
    monkeypatch.setattr('mmrahp.utils.output_records.get_cache_dir', lambda: tmp_path / 'records')
    monkeypatch.setattr('mmrahp.apis.inferencer.SceneGraphInferencer', lambda *_, **__: inferencer)
    monkeypatch.setattr(
        inferencer.model, 'extract_features', lambda images, _task: [features] * len(images)
    )
    monkeypatch.setattr('mmrahp.apis.batch.run.show_progress', lambda results, *_: results)

    def run_command(arguments):
        try:
            status = main(['predict', *OPTIONS, '--out', str(OUTPUT), *arguments.split()])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, capsys.readouterr().err

    return run_command


def make_record(hat=HAT, **extra):
    objects = [{'label': 'person', 'box': PERSON}, {'label': 'hat', 'box': hat}]
    return {'image': 'a.jpg', 'objects': objects, **extra}


def write_records(path, *records):
    Path(path).write_text(''.join(json.dumps(record) + '\n' for record in records))


def read_records():
    return [json.loads(line) for line in OUTPUT.read_text().splitlines()]


def read_files():
    return {path: path.read_bytes() for path in Path().rglob('*') if path.is_file()}


def assert_rejected(predict, arguments, cause):
    before = read_files()
    status, error = predict(arguments)
    assert (status, error.count('\n')) == (2, 1) and cause in error
    assert read_files() == before


def test_predict_own_output_is_replaced_and_corrections_are_not(predict):
    for name in ('a.jpg', 'b.jpg'):
        assert predict(name) == (0, '')
        assert [record['image'] for record in read_records()] == [name]
    assert sorted(os.listdir()) == ['a.jpg', 'b.jpg', 'out.jsonl']
    corrected = make_record(image='b.jpg')
    write_records(OUTPUT, corrected)
    assert_rejected(predict, 'a.jpg', 'was modified')

    assert predict('a.jpg b.jpg --resume') == (0, '')
    assert [record['image'] for record in read_records()] == ['b.jpg', 'a.jpg']
    assert read_records()[0] == corrected
    assert_rejected(predict, 'a.jpg', 'was modified')
    assert predict('a.jpg --overwrite') == (0, '') and len(read_records()) == 1


def test_predict_foreign_files_are_rejected_before_the_model_loads(predict, monkeypatch):
    monkeypatch.setattr('mmrahp.apis.inferencer.SceneGraphInferencer', None)
    Path('b.graph.jpg').write_text('mine')
    assert_rejected(predict, 'a.jpg b.jpg --draw .', 'b.graph.jpg: exists')
    assert_rejected(predict, 'a.jpg --out a.json', 'must end in .jsonl')
    assert_rejected(predict, 'a.jpg --draw a.png', 'is a directory')
    write_records(OUTPUT, make_record(relations=[{'subject': 0, 'predicate': 'on', 'object': 1}]))
    assert_rejected(predict, 'a.jpg', 'no record of writing it')
    assert_rejected(predict, 'a.jpg --resume', 'do not reproduce its lines')


@pytest.mark.parametrize(
    ('first', 'second'),
    [
        (make_record(tag='A'), make_record(tag='B')),
        (make_record(), make_record(hat=[150, 30, 370, 170])),
    ],
)
def test_resume_repeated_image_gets_one_line_per_input(predict, first, second):
    write_records('boxes.jsonl', first | {'width': 100, 'height': 600}, second)
    assert predict('boxes.jsonl')[0] == 1
    write_records('boxes.jsonl', first, second)
    for _ in range(2):
        assert predict('a.jpg boxes.jsonl --resume') == (0, '')
        kept, detected, added = read_records()
        for actual, expected in ((kept, second), (added, first)):
            assert actual.get('tag') == expected.get('tag')
            assert actual['objects'][1] == expected['objects'][1]
        assert 'score' in detected['objects'][0]


def test_resume_last_line_without_newline_is_kept(predict):
    predict('a.jpg b.jpg')
    expected = OUTPUT.read_bytes()
    OUTPUT.write_bytes(expected.splitlines()[0])
    assert predict('b.jpg --resume') == (0, '') and OUTPUT.read_bytes() == expected
    OUTPUT.write_bytes(expected.replace(b'"b.jpg",', b'"b.jpg"').rstrip())
    assert_rejected(predict, 'b.jpg --resume', 'line 2: cannot be resumed')


@settings(max_examples=15)
@given(st.text(min_size=1, max_size=6), st.floats(0, 1), st.sampled_from([None, False, [-1]]))
def test_stored_output_cut_at_any_byte_keeps_complete_lines(tmp_path_factory, text, score, value):
    objects = [SceneObject(f'a{text}', (0, 0, 9.5, 9), score)]
    graph = SceneGraph('/a.jpg', 9, 9, objects, [Relation(0, 'on', 0, novel=True)], {'x': value})
    line, path = serialize_graph(graph).encode(), tmp_path_factory.getbasetemp() / 'cut.jsonl'
    path.write_bytes(line * 2)
    for size in reversed(range(len(line))):
        os.truncate(path, len(line) + size)
        assert StoredOutput(path).complete_size == len(line) + size * (size == len(line) - 1)


def test_resume_checkpoint_is_compared_by_content(predict):
    Path('model.pth').write_text('first')
    predict('a.jpg --model model.pth')
    Path('model.pth').rename('moved.pth')
    Path('model.pth').write_text('other')
    assert_rejected(predict, 'b.jpg --resume --model model.pth', 'another --model')
    assert_rejected(predict, 'b.jpg --resume --model moved.pth --predicates-per-pair 2', 'per-pair')
    assert predict('b.jpg --resume --model moved.pth') == (0, '')


@pytest.mark.parametrize('has_version_1_metadata', [False, True])
def test_resume_without_record_requires_a_reproduced_line(predict, has_version_1_metadata):
    predict('a.jpg b.jpg --out complete.jsonl')
    complete = Path('complete.jsonl').read_bytes()
    if has_version_1_metadata:
        metadata = dict(version=1, model=None, bank=None, top=2, threshold=None, explain=False)
        metadata |= dict(objects=['person', 'hat'], predicates=['wear', 'on'])
        write_records('.out.jsonl.resume', metadata)
    other_model = json.loads(complete.splitlines()[0])
    other_model['relations'][0]['score'] *= 0.9
    write_records(OUTPUT, other_model)
    assert_rejected(predict, 'a.jpg b.jpg --resume', 'do not reproduce its lines')
    OUTPUT.write_bytes(complete[:-30])
    assert predict('a.jpg b.jpg --resume') == (0, '') and OUTPUT.read_bytes() == complete


def test_resume_interrupted_run_survives_loss_of_the_cache(predict, monkeypatch, tmp_path):
    write_line = OutputFile.write_line

    def interrupt_at_second_image(output, line):
        if 'b.jpg' in line:
            raise KeyboardInterrupt
        write_line(output, line)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, 'write_line', interrupt_at_second_image)
        assert predict('a.jpg b.jpg --draw out')[0] == 130
    shutil.rmtree(tmp_path / 'records')
    stale = Path('out', f'.{"0" * 32}.partial')
    stale.touch()
    os.utime(stale, (0, 0))
    assert_rejected(predict, 'a.jpg b.jpg --resume --top 1', 'another --top')
    assert predict('a.jpg b.jpg --resume --draw out') == (0, '') and len(read_records()) == 2
    assert sorted(os.listdir('out')) == ['a.graph.jpg', 'b.graph.jpg']
    assert not Path('.out.jsonl.resume').exists()


def test_resume_second_run_on_one_file_is_rejected(predict):
    predict('a.jpg')
    with OutputFile(OUTPUT, OutputGuard(), Settings().compute_metadata).lock():
        for arguments in ('b.jpg --resume', 'b.jpg --overwrite'):
            assert_rejected(predict, arguments, 'another run is writing')


def test_resume_draws_stored_lines_without_the_model(predict, monkeypatch):
    predict('a.jpg --out other.jsonl --draw expected')
    predict('a.jpg')
    monkeypatch.delattr(Stages, '_inferencer')
    assert predict('a.jpg --resume --draw out') == (0, '')
    expected = Path('expected/a.graph.jpg').read_bytes()
    assert Path('out/a.graph.jpg').read_bytes() == expected
    write_records(OUTPUT, read_records()[0] | {'relations': []})
    assert predict('a.jpg --resume --draw out') == (0, '')
    assert Path('out/a.graph.jpg').read_bytes() != expected


def test_resume_new_image_does_not_take_an_earlier_visualization(predict):
    predict('a.jpg --draw out')
    shutil.copy('a.jpg', 'a.jpeg')
    assert predict('a.jpeg --resume --draw out') == (0, '')
    assert sorted(os.listdir('out')) == ['a-2.graph.jpg', 'a.graph.jpg']


@pytest.mark.parametrize('option', ['--detector', '--filter-object'])
def test_resume_with_another_detector_or_filter_is_rejected(predict, option):
    write_detector('yolos', Path('hat'))
    assert predict('a.jpg')[0] == 0
    assert_rejected(predict, f'a.jpg b.jpg --resume {option} hat', f'begun with another {option}')


def test_predict_unlabeled_boxes_are_classified_once(predict):
    write_records('boxes.jsonl', {'image': 'a.jpg', 'objects': [{'box': PERSON}, {'box': HAT}]})
    for _ in range(2):
        assert predict('boxes.jsonl --resume') == (0, '')
        [record] = read_records()
        assert [item['label'] for item in record['objects']] == ['person', 'hat']
    write_records('boxes.jsonl', {'image': 'a.jpg', 'objects': [{'class': 'hat', 'box': HAT}]})
    assert_rejected(predict, 'boxes.jsonl', '"label" is missing')


def test_predict_boxes_in_another_format_give_the_same_graph(predict):
    write_records('boxes.jsonl', make_record() | {'objects': [{'label': 'hat', 'box': HAT}] * 2})
    main(['convert', 'boxes.jsonl', '--to', 'coco', '--out', 'coco'])
    predict('boxes.jsonl')
    expected = read_records()[0]['relations']
    assert len(expected) == 2
    assert predict('coco --from coco') == (0, '') and read_records()[0]['relations'] == expected
    assert_rejected(predict, 'a.jpg --subset val', 'dataset options do not apply')


def test_predict_rejected_predicate_ends_the_run_once(predict):
    write_records('boxes.jsonl', make_record(), make_record())
    assert_rejected(predict, f'boxes.jsonl --predicates {"x-" * 90}x,on', 'token')


def test_predict_threshold_above_all_scores_is_reported(predict):
    status, error = predict('a.jpg b.jpg --threshold 1')
    assert status == 0 and error.count('\n') == 1
    assert '2 of 2 images have no relation' in error and 'reaches the threshold 1;' in error
