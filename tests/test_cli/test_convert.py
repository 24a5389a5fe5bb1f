import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrahp import Relation, SceneGraph, SceneObject
from mmrahp.cli import main
from mmrahp.structures.jsonl import read_graphs, write_graphs
from mmrahp.structures.names import read_names


def run_convert(*arguments):
    assert main(['convert', *map(str, arguments)]) == 0


def assert_round_trip(source, format_name, directory):
    run_convert(source, '--to', format_name, '--out', directory / format_name)
    run_convert(directory / format_name, '--out', directory / 'back.jsonl')
    pairs = list(zip(read_graphs(source), read_graphs(directory / 'back.jsonl'), strict=True))
    for before, after in pairs:
        assert (after.width, after.height) == (before.width, before.height)
        assert after.relations == before.relations
        assert [o.label for o in after.objects] == [o.label for o in before.objects]
        old, new = (np.reshape([o.box for o in g.objects], (-1, 4)) for g in (before, after))
        if format_name == 'coco':
            assert np.array_equal(old, new)
        else:
            clipped = old.clip(0, [before.width - 1, before.height - 1] * 2)
            tolerance = max(before.width, before.height) / 2048
            assert new == pytest.approx(clipped, abs=tolerance + 1e-9)
    return pairs


@pytest.mark.parametrize('format_name', ['coco', 'vg150'])
def test_convert_round_trip_with_images_preserves_graphs_and_files(
    sample_dataset, tmp_path, format_name
):
    pairs = assert_round_trip(sample_dataset / 'val.jsonl', format_name, tmp_path)
    assert len(pairs) == 6
    assert all(Path(a.image).read_bytes() == Path(b.image).read_bytes() for a, b in pairs)


@st.composite
def generate_graphs(draw):
    width, height = draw(st.integers(20, 5000)), draw(st.integers(20, 5000))
    xs, ys = (st.lists(st.integers(100, 10 * n), min_size=2, max_size=2) for n in (width, height))
    names = st.sampled_from(['a', 'B c', '猫', 'x, y'])
    objects = [
        SceneObject(name, (min(x) / 10, min(y) / 10, max(x) / 10, max(y) / 10))
        for name, x, y in draw(st.lists(st.tuples(names, xs, ys), max_size=3))
    ]
    indices = st.integers(0, max(len(objects) - 1, 0))
    relations = draw(
        st.lists(st.builds(Relation, indices, names, indices), max_size=2 * len(objects))
    )
    return SceneGraph(f'{draw(st.integers(1590, 1593))}.jpg', width, height, objects, relations)


@settings(max_examples=20)
@given(st.lists(generate_graphs(), min_size=1, max_size=3), st.sampled_from(['coco', 'vg150']))
def test_convert_round_trip_with_arbitrary_graphs_preserves_them(
    tmp_path_factory, graphs, format_name
):
    directory = tmp_path_factory.mktemp('round_trip')
    write_graphs(directory / 'source.jsonl', graphs)
    assert len(assert_round_trip(directory / 'source.jsonl', format_name, directory)) == len(graphs)


def build_graph(image, label, predicate):
    objects = [SceneObject(label, (0, 0, 9, 9)), SceneObject('table', (5, 5, 30, 30))]
    return SceneGraph(image, 64, 48, objects, [Relation(0, predicate, 1)])


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graphs('train.jsonl', [build_graph('7.jpg', 'vase, tall', 'on')])
    write_graphs('test.jsonl', [build_graph('9.jpg', 'cat', 'below')])
    return tmp_path


def test_convert_to_vg150_with_test_set_merges_vocabularies(working_directory, capsys):
    run_convert('train.jsonl', '--test', 'test.jsonl', '--to', 'vg150', '--out', 'vg')
    run_convert('vg', '--subset', 'test')
    assert json.loads(capsys.readouterr().out)['image'] == str(
        working_directory / 'vg/VG_100K/9.jpg'
    )
    run_convert('vg', '--out', 'new/all.jsonl', '--write-names')
    assert [g.triplets() for g in read_graphs('new/all.jsonl')] == [
        [('vase, tall', 'on', 'table')],
        [('cat', 'below', 'table')],
    ]
    assert read_names(Path('new/objects.txt')) == ['table', 'vase, tall', 'cat']


@pytest.mark.parametrize(
    ('arguments', 'cause'),
    [
        ('train.jsonl --out ./train.jsonl --overwrite', 'is the input'),
        ('vg --to vg150 --out vg --overwrite', 'is the input'),
        ('test.jsonl --out train.jsonl', 'no record of writing it'),
        ('vg --to coco --out vg/image_data.json --overwrite', 'is the input'),
        ('test.jsonl --out new.txt', 'must end in .jsonl'),
        ('test.jsonl --to coco --out new.jsonl', 'must end in .json'),
        ('test.jsonl --to vg150 --out new.h5', 'this output is a directory'),
        ('test.jsonl --to vg150 --out -', 'this output is a directory'),
        ('test.jsonl --out - --write-names', 'needs --out FILE'),
        ('train.jsonl --to coco', 'needs --out'),
        ('train.jsonl --subset val', '--subset does not apply to the JSON Lines format'),
        ('vg/image_data.json', 'not in a known format'),
        ('.', 'name an annotation file: test.jsonl, train.jsonl'),
        ('trian.jsonl', 'no such file'),
        (
            'train.jsonl --objects cat,dog --out test.jsonl --overwrite',
            "line 1: 'vase, tall' is not among",
        ),
    ],
)
def test_convert_with_invalid_arguments_modifies_no_file(
    working_directory, capsys, arguments, cause
):
    run_convert('train.jsonl', '--to', 'vg150', '--out', 'vg')
    before = read_files(working_directory)
    with pytest.raises(SystemExit, match='2'):
        run_convert(*arguments.split())
    assert cause in capsys.readouterr().err
    assert read_files(working_directory) == before


def test_convert_with_skip_bad_skips_invalid_lines(working_directory, capsys):
    Path('both.jsonl').write_text('invalid\n' + Path('test.jsonl').read_text())
    run_convert('both.jsonl', '--skip-bad', '--out', 'valid.jsonl')
    assert 'skipped: both.jsonl, line 1' in capsys.readouterr().err
    assert [os.path.basename(graph.image) for graph in read_graphs('valid.jsonl')] == ['9.jpg']


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob('*') if path.is_file()}


@pytest.mark.parametrize(
    'name', ['vg/VG-SGG.h5', 'vg/image_data.json', 'vg/VG_100K/7.jpg', 'predicates.txt']
)
def test_convert_with_modified_output_raises_before_writing(working_directory, capsys, name):
    Path('7.jpg').write_bytes(b'first image')
    arguments = '--to', 'vg150', '--out', 'new/vg', '--write-names'
    run_convert('train.jsonl', *arguments)
    Path('7.jpg').write_bytes(b'second image')
    write_graphs('train.jsonl', [build_graph('7.jpg', 'cup', 'under')])
    original = Path('new', name).read_bytes()
    Path('new', name).write_text('corrected')
    before = read_files('new')
    with pytest.raises(SystemExit, match='2'):
        run_convert('train.jsonl', *arguments)
    assert f'{name}: was modified' in capsys.readouterr().err and read_files('new') == before

    Path('new', name).write_bytes(original)
    run_convert('train.jsonl', *arguments)
    assert Path('new/vg/VG_100K/7.jpg').read_bytes() == b'second image'
    assert read_names(Path('new/predicates.txt')) == ['under']


def test_convert_with_existing_attribute_files_renames_them(working_directory, capsys):
    run_convert('train.jsonl', '--to', 'vg150', '--out', 'vg')
    older = Path('vg/VG-SGG.h5').rename('vg/VG-SGG-with-attri.h5').read_bytes()
    Path('vg/VG-SGG-dicts.json').rename('vg/VG-SGG-dicts-with-attri.json')
    with pytest.raises(SystemExit, match='2'):
        run_convert('test.jsonl', '--to', 'vg150', '--out', 'vg')
    run_convert('test.jsonl', '--to', 'vg150', '--out', 'vg', '--overwrite')
    run_convert('vg', '--out', 'back.jsonl')
    assert [g.triplets() for g in read_graphs('back.jsonl')] == [[('cat', 'below', 'table')]]
    assert Path('vg/VG-SGG-with-attri.h5.bak').read_bytes() == older


def test_convert_with_missing_image_and_stale_copy_raises(working_directory, capsys):
    Path('old.jpg').write_bytes(b'image')
    write_graphs('train.jsonl', [build_graph('old.jpg', 'cup', 'on')])
    write_graphs('test.jsonl', [build_graph('new.jpg', 'cat', 'on')])
    run_convert('train.jsonl', '--to', 'vg150', '--out', 'vg')
    with pytest.raises(SystemExit, match='2'):
        run_convert('test.jsonl', '--to', 'vg150', '--out', 'vg', '--overwrite')
    assert 'vg/VG_100K/1.jpg would be used instead' in capsys.readouterr().err


def test_convert_with_input_class_list_keeps_it(working_directory, capsys):
    Path('predicates.txt').write_text('# comment\non\nunder\n')
    run_convert('train.jsonl', '--out', 'copy.jsonl', '--write-names')
    with pytest.raises(SystemExit, match='2'):
        run_convert(
            *['train.jsonl', '--out', 'c.jsonl', '--write-names', '--exclude', 'on', '--overwrite']
        )
    error = capsys.readouterr().err
    assert 'no relation is left' in error and 'predicates.txt: is the input' in error
    assert Path('predicates.txt').read_text() == '# comment\non\nunder\n'


def test_convert_to_symlink_or_stdout_keeps_image_paths_valid(working_directory, capsys):
    Path('link.jsonl').symlink_to('store/target.jsonl')
    run_convert('train.jsonl', '--out', 'link.jsonl')
    for path in ('link.jsonl', 'store/target.jsonl'):
        assert [graph.image for graph in read_graphs(path)] == [str(working_directory / '7.jpg')]
    run_convert('train.jsonl', '--to', 'coco', '--out', '-')
    assert json.loads(capsys.readouterr().out)['images'][0]['file_name'] == str(
        working_directory / '7.jpg'
    )
