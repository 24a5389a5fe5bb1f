import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrahp.structures.names import MAX_NAMES, format_names, read_names, split_names
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

NAMES = ['Dog', 'traffic_light', '自行车']


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    'vocabulary',
    [
        NAMES,
        'Dog,traffic_light,自行车',
        ' Dog , dog,, traffic_light; Traffic  Light，自行车,',
        '"Dog", \'traffic_light\', 自行车',
        json.dumps(NAMES),
    ],
)
def test_read_names_with_inline_list_returns_unique_names(vocabulary):
    assert read_names(vocabulary) == NAMES


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('v.txt', '\ufeffDog \r\n\r\n\ttraffic_light\r\nDOG\r\n自行车'),
        ('v.txt', 'Objects:\n# animals\nDog\ntraffic_light,\n自行车\n'),
        ('v', 'Dog, traffic_light, 自行车\n'),
        ('v.CSV', 'Class name;\n"Dog";\n;\ntraffic_light;\n自行车;\n'),
        ('v.csv', 'sep=,\nMy things\n\nlabel\nDog\ntraffic_light\n自行车'),
        ('v.json', '\ufeff' + json.dumps([*NAMES, ' dog', ''], indent=1)),
    ],
)
def test_read_names_with_formatting_variants_returns_equal_names(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_names(name) == read_names(tmp_path / name) == NAMES


def test_read_names_with_names_like_paths_or_headers_keeps_them(tmp_path):
    (tmp_path / 'v.txt').write_text('label\n"tench, a fish"\n$x^2$\n')
    (tmp_path / 'dog').mkdir()
    assert read_names('v.txt') == ['label', 'tench, a fish', '$x^2$']
    assert read_names('dog') == ['dog']
    assert read_names('tv/monitor,') == ['tv/monitor']
    assert read_names('st. bernard') == ['st. bernard']
    assert len(read_names(','.join(f'name {i}' for i in range(1000)))) == 1000


@pytest.mark.parametrize(
    'path_text', ['object.txt', 'objects.tx', 'lists/mine', 'objcts', 'a,b.json']
)
def test_read_names_with_misspelled_path_raises(tmp_path, path_text):
    (tmp_path / 'objects.txt').write_text('dog')
    with pytest.raises(InputError, match=f'{path_text}: no such file'):
        read_names(path_text)


@pytest.mark.parametrize(
    ('content', 'cause'),
    [
        (b'\n \n', 'no names'),
        (b'dog\ncat,7\n', 'line 2: expected one name'),
        (b'["dog",\n"cat"', 'line 2: not valid JSON'),
        (b'["dog", 7]', 'must be text'),
        (b'{"dog": 1}', 'a JSON list'),
        (b'[' * 100_000, 'not valid JSON'),
        ('dog'.encode('utf-16'), 'UTF-8'),
        ('dog'.encode('utf-16-le'), 'UTF-8'),
        (b'x' * 201, '200 characters'),
        ('\n'.join(map(str, range(MAX_NAMES + 1))).encode(), '10,000 names'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_read_names_with_invalid_file_reports_cause(tmp_path, content, cause):
    (tmp_path / 'v.txt').write_bytes(content)
    with pytest.raises(InputError, match=f'v.txt.*{cause}'):
        read_names('v.txt')


@given(st.text(max_size=60))
def test_split_names_with_arbitrary_text_is_idempotent_or_raises(text):
    try:
        names = split_names(text)
    except InputError as error:
        assert '\n' not in str(error)
    else:
        assert read_names(names) == names


@pytest.mark.parametrize(
    ('file_name', 'content'),
    [
        ('v.json', '["__background__", "on", "N/A", "next to"]'),
        ('v.json', '{"10": "next to", "0": "__no_relation__", "9": "on"}'),
        ('v.json', '[{"id": 2, "name": "next to"}, {"id": 1, "name": "on"}]'),
        ('v.yaml', 'nc: 2\nnames:\n  1: next to\n  0: on\n'),
        ('v.txt', '__ignore__\n_background_\non\nnext to\n'),
        ('v.txt', '1. on\n2. next to\n'),
        ('v.txt', '1. on\nnext to\n'),
        ('v.txt', '(1) "on"\n(2) “next to”\n'),
        ('v.txt', '1.on\n2.next to\n'),
        ('v.txt', '1.\ton\n2.\tnext to\n'),
        ('v.txt', '1、on\n2、next to\n'),
        ('v.txt', 'a) on\nb) next to\n'),
        ('v.txt', '0 __background__\n1 on\n2 next to\n'),
        ('v.txt', '0: on\n1: next to\n'),
        ('v.txt', '1 - on\n2 - next to\n'),
        ('v.txt', 'n01440764 on\nn01443537 next to\n'),
        ('v.txt', 'on  # contact\nnext to\n'),
        ('v.md', '**Contact:**\n- **on**\n---\nNear:\n  * [x] `next to`\n'),
        ('v.txt', '•\ton\n•\tnext to\n'),
        ('v.md', '| id | name |\n| --- | :-- |\n| 1 | on |\n| 2 | next to |\n'),
        ('v.md', '| name |\n| --- |\n| on |\n| next to |\n'),
        ('v.csv', 'predicate\non\n"next\r\nto"\n'),
        ('v.csv', 'id,name\n2,next to\n1,on\n'),
        ('v.txt', 'id,name\n1,on\n2,next to\n'),
        ('v.csv', '"Name";"Class ID"\n"on";"1"\n"next to";"7"\n'),
        ('v.csv', 'Exported list,,\n\nid,name,note\n1,on,contact\n2,next to\n'),
        ('v.csv', 'id,name\n1,on\n2,next\tto\n'),
        ('v.csv', 'class,label\n0,on\n1,next to\n'),
        ('v.csv', ',0\n0,on\n1,next to\n'),
        ('v.csv', ',name\n0,on\n1,next to\n'),
        ('v.csv', 'id,word\n0,on\n1,next to\n'),
        ('v.csv', 'LabelName,DisplayName\n/m/01,on\n/m/0_2,next to\n'),
        ('v.tsv', 'on\t900\nnext to\t40\n'),
    ],
)
def test_read_names_with_markers_ids_and_placeholders_drops_them(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content.encode())
    assert read_names(file_name) == ['on', 'next to']


@pytest.mark.parametrize(
    'text', ['1. on, 2. next to', '- on\n- next to', '1,on\n2,next to', '__background__,on,next to']
)
def test_split_names_with_markers_ids_and_placeholders_drops_them(text):
    assert split_names(text) == ['on', 'next to']


@pytest.mark.parametrize(
    'names',
    [
        ['1 euro coin', '2 euro coin'],
        ['7 up', '8 ball'],
        ['1.5 liter bottle', '2.5 liter bottle'],
        ['1. FC Köln', 'Ajax', 'Porto'],
        ['E. coli', 'S. aureus'],
        ['-5 sign', '12" pizza', '#1 jersey', 'room # 5', 'a|b'],
        ['background', 'none', '0', '1'],
    ],
)
def test_read_names_with_names_like_markers_keeps_them(tmp_path, names):
    (tmp_path / 'v.txt').write_text('\n'.join(names))
    assert read_names('v.txt') == split_names(', '.join(names)) == names


def test_read_names_with_separators_inside_a_cell_keeps_them(tmp_path):
    (tmp_path / 'v.csv').write_text('id;name\n1;tench, a fish\n2;"12"" pizza; large"\n')
    expected = ['tench, a fish', '12" pizza; large']
    assert read_names('v.csv') == split_names('"tench, a fish", "12"" pizza; large"') == expected


@pytest.mark.parametrize(
    ('content', 'cause'),
    [
        ('on\n"next to\nunder\n', 'line 2: the quote'),
        ('object,predicate\nmug,on\ndesk,under\n', 'line 2: expected one name'),
        ('id,name\n1,tench, a fish\n2,on\n', 'expected one name'),
        ('1,10\n2,20\n', 'line 1: expected one name'),
        ('__background__\n', 'no names'),
        ('id,name\n', 'no names'),
        ('id\n1\n2\n', 'no names'),
    ],
)
def test_read_names_with_ambiguous_table_raises(tmp_path, content, cause):
    (tmp_path / 'v.csv').write_text(content)
    with pytest.raises(InputError, match=f'v.csv.*{cause}'):
        read_names('v.csv')


AMBIGUOUS_NAMES = ['# x', '[a]', '{', 'a;b', '"', '1. a', '- a', 'a:', '__background__', 'x' * 300]


@settings(max_examples=200)
@given(st.lists(st.text(max_size=8) | st.sampled_from(AMBIGUOUS_NAMES), min_size=1, max_size=4))
def test_format_names_with_any_label_round_trips(tmp_path_factory, labels):
    names = {
        normalize_name(label): ' '.join(label.split()) for label in labels if normalize_name(label)
    }
    path = tmp_path_factory.getbasetemp() / 'objects.txt'
    path.write_text(format_names(list(names.values())))
    assert read_names(path, enforce_limits=False) == list(names.values())


def test_format_names_with_ordinary_names_omits_header():
    assert format_names(['mug', 'traffic light']) == 'mug\ntraffic light\n'
