"""The V-COCO and VSR readers, on a generated copy of COCO."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmrahp import InputError
from mmrahp.cli import main
from mmrahp.datasets.formats.coco_images import COCO_CLASSES
from mmrahp.datasets.formats.graphs import read_located_graphs
from mmrahp.datasets.formats.vcoco import PREDICATES_BY_VERB
from mmrahp.datasets.formats.vsr import PREDICATES
from mmrahp.registry import DATASETS
from mmrahp.structures.jsonl import read_graphs

PERSON, RACKET, BALL = (40, 20, 120, 180), (100, 60, 160, 100), (300, 40, 320, 60)
IMAGE_PATH = 'coco/train2017/000000000007.jpg'
VCOCO_FILE_NAME = 'COCO_train2014_000000000007.jpg'
VCOCO = {
    'annotations': [
        {
            'boxes_h': [PERSON] * 3,
            'boxes_o': [RACKET, RACKET, BALL],
            'verb': [0, 1, 2],
            'object': [2, 2, 3],
        }
    ],
    'objects': ['background', 'person', 'tennis racket', 'sports ball'],
    'verbs': ['hold obj', 'hit instr', 'hit obj'],
    'filenames': [VCOCO_FILE_NAME],
    'size': [[400, 200]],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(IMAGE_PATH)


def write_image(path, size=(400, 200)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new('RGB', size).save(path)


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_vcoco(**changes):
    return write_file('vcoco/instances_vcoco_train_size.json', VCOCO | changes)


def write_instances(path='coco/annotations/instances_train2017.json'):
    """A person, a racket, two chairs and a crowd of people."""
    items = [
        (1, [40, 20, 80, 160], 0),
        (43, [100, 60, 60, 40], 0),
        (62, [0, 0, 40, 40], 0),
        (62, [40, 0, 40, 40], 0),
        (1, [0, 0, 400, 100], 1),
    ]
    names = {1: 'person', 43: 'tennis racket', 62: 'chair'}
    document = {
        'images': [{'id': image_id, 'width': 400, 'height': 200} for image_id in (7, 8)],
        'annotations': [
            dict(image_id=image_id, category_id=label, bbox=box, iscrowd=is_crowd, segmentation=[])
            for image_id in (7, 8)
            for label, box, is_crowd in items
        ],
        'categories': [{'id': label, 'name': name} for label, name in names.items()],
    }
    return write_file(path, document)


def write_yolo_labels(directory='coco/labels/train2017'):
    lines = ['0 .2 .5 .2 .8', '38 .325 .4 .15 .2', '56 .05 .1 .1 .2', '56 .15 .1 .1 .2']
    write_file(f'{directory}/000000000007.txt', '\n'.join(lines))
    return directory


def build_statement(caption='The person is at the tennis racket.', relation='at', **changes):
    return dict(image='000000000007.jpg', caption=caption, label=1, relation=relation) | changes


def write_vsr(*extra_statements):
    statements = [
        build_statement('The tennis racket is touching the person.', 'touching'),
        build_statement('The person contains the tennis racket.', 'contains', label=0),
        *extra_statements,
    ]
    return write_file('vsr/train.jsonl', '\n'.join(map(json.dumps, statements)))


def load_graph(path, **options):
    ((_, graph),) = read_located_graphs(path, options)
    return graph


def list_triplets(relations):
    return [(relation.subject, relation.predicate, relation.object) for relation in relations]


def test_convert_vcoco_with_three_verbs_writes_relations_and_negatives():
    assert main(['convert', write_vcoco(), '--out', 'out.jsonl', '--write-names']) == 0
    (graph,) = read_graphs('out.jsonl')
    assert (graph.image, graph.width, graph.height) == (IMAGE_PATH, 400, 200)
    assert [item.box for item in graph.objects] == [PERSON, RACKET, BALL]
    assert graph.triplets() == [
        ('person', 'holding', 'tennis racket'),
        ('person', 'hitting with', 'tennis racket'),
        ('person', 'hitting', 'sports ball'),
    ]
    assert list_triplets(graph.negative_relations) == [
        (0, 'hitting', 1),
        (0, 'holding', 2),
        (0, 'hitting with', 2),
    ]
    assert Path('objects.txt').read_text() == 'person\ntennis racket\nsports ball\n'


def test_vcoco_with_person_as_object_only_gives_it_no_negatives():
    item = {'boxes_h': [PERSON], 'boxes_o': [RACKET], 'verb': [0], 'object': [1]}
    graph = load_graph(write_vcoco(annotations=[item]))
    assert list_triplets(graph.negative_relations) == [(0, 'hitting with', 1), (0, 'hitting', 1)]


def test_vcoco_without_sizes_reads_them_from_the_2014_release():
    (item,) = VCOCO['annotations']
    document = {
        'annotations': [
            {key: item[key] for key in ('boxes_h', 'boxes_o')}
            | {'actions': item['verb'], 'objects': item['object'], 'file_name': VCOCO_FILE_NAME}
        ],
        'classes': VCOCO['verbs'],
        'objects': VCOCO['objects'],
    }
    write_image(f'vcoco/mscoco2014/train2014/{VCOCO_FILE_NAME}')
    path = write_file('vcoco/instances_vcoco_train.json', document)
    graph = load_graph(path)
    assert (graph.image, graph.width) == (f'vcoco/mscoco2014/train2014/{VCOCO_FILE_NAME}', 400)
    assert graph == load_graph(write_vcoco())
    with pytest.raises(InputError, match='scale_boxes needs the original image size'):
        load_graph(path, scale_boxes=True)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        ({'verbs': ['hold obj', 'adjust']}, "'adjust' is not among V-COCO's 24 verbs"),
        ({'verbs': ['hold obj']}, r'annotations\[0\]: predicate id 1 is out of range'),
        ({'size': [[400, 200]] * 2}, 'must have equal lengths, not 1, 1 and 2'),
        ({'annotations': [VCOCO['annotations'][0] | {'verb': [0]}]}, '"verb" has 1'),
        ({'filenames': ['dog.jpg']}, "'dog.jpg' is not a COCO file name"),
    ],
)
def test_vcoco_with_invalid_document_reports_cause(changes, message):
    with pytest.raises(InputError, match=message):
        load_graph(write_vcoco(**changes))


def test_vcoco_with_original_file_names_the_supported_one():
    path = write_file('vcoco_train.json', [{'action_name': 'hold', 'role_object_id': [1, 2]}])
    with pytest.raises(InputError, match='use instances_vcoco_NAME.json'):
        load_graph(path)


@pytest.mark.parametrize(
    ('write_boxes', 'custom_path'),
    [
        (write_instances, None),
        (write_instances, 'other/boxes.json'),
        (write_yolo_labels, None),
        (write_yolo_labels, 'other/flat'),
    ],
)
def test_convert_vsr_with_each_box_source_writes_the_same_graph(write_boxes, custom_path):
    options = ['--option', f'annotations={custom_path}'] if custom_path else []
    write_boxes(*filter(None, [custom_path]))
    assert main(['convert', write_vsr(), '--out', 'out.jsonl', *options]) == 0
    (graph,) = read_graphs('out.jsonl')
    assert (graph.image, graph.width, graph.height) == (IMAGE_PATH, 400, 200)
    assert [item.box for item in graph.objects] == [RACKET, PERSON]
    assert graph.triplets() == [('tennis racket', 'touching', 'person')]
    assert list_triplets(graph.negative_relations) == [(1, 'contains', 0)]


def test_vsr_with_unresolved_statements_skips_them_with_warnings(caplog):
    write_instances()
    path = write_vsr(
        build_statement('The person is at the chair.'),
        build_statement('The dog is at the person.'),
        build_statement(image='000000000009.jpg'),
    )
    assert len(load_graph(path).relations) == 1
    assert re.search(r'line 3: skipped, .* one box each \(2 in all\) \(and 1 more', caplog.text)


@pytest.mark.parametrize(
    ('statement', 'message'),
    [
        (build_statement(label=2), 'line 3: "label" must be 0 or 1, not 2'),
        (build_statement(relation='riding'), 'line 3: "relation" is \'riding\''),
        (build_statement('The man is at the chair.'), 'line 3: "caption" must be'),
        ({'image': '7.jpg'}, "line 3: 'caption' is missing"),
        (build_statement(None), 'line 3: "caption" must be a string, not None'),
        (
            build_statement('The person contains the tennis racket.', 'contains'),
            'line 3 contradicts an earlier statement',
        ),
    ],
)
def test_vsr_with_invalid_statement_reports_line_and_cause(statement, message):
    write_instances()
    with pytest.raises(InputError, match=message):
        load_graph(write_vsr(statement))


def test_vsr_with_missing_or_invalid_boxes_reports_cause():
    with pytest.raises(InputError, match='has no boxes for its images; set --option annotations='):
        load_graph(write_vsr())
    write_file('coco/labels/000000000007.txt', '0 40 20 80 160')
    with pytest.raises(InputError, match=r'7\.txt, line 1: 160 is out of range'):
        load_graph(write_vsr())
    with pytest.raises(InputError, match="empty.json: not a COCO instances file: 'categories'"):
        load_graph(write_vsr(), annotations=write_file('empty.json', {}))


@pytest.mark.parametrize('write_annotations', [write_vcoco, write_vsr])
def test_check_with_resized_image_requires_scale_boxes(write_annotations, capsys):
    write_instances()
    path = write_annotations()
    assert main(['check', path]) == 0
    assert re.search(r', [13] negative relations?\n', capsys.readouterr().out)
    write_image(IMAGE_PATH, (100, 100))
    assert main(['check', path]) == 1
    assert main(['check', path, '--option', 'scale_boxes=true']) == 0
    assert (10, 10, 30, 90) in [item.box for item in load_graph(path, scale_boxes=True).objects]


@pytest.mark.parametrize(
    ('dataset_type', 'write_annotations', 'expected'),
    [
        ('VCOCODataset', write_vcoco, [[0, 1, 2], [0, 2, 0], [0, 2, 1]]),
        ('VSRDataset', write_vsr, [[1, 0, PREDICATES.index('contains')]]),
    ],
)
def test_dataset_with_each_format_yields_negatives(dataset_type, write_annotations, expected):
    write_instances()
    cfg = dict(data_root='./', ann_file=write_annotations(), pipeline=[dict(type='LoadPhoto')])
    negatives = DATASETS.build(dict(cfg, type=dataset_type)).get_data_info(0)['negative_relations']
    assert (negatives.tolist(), negatives.dtype) == (expected, np.int64)


def test_builtin_class_lists_with_research_data_match_it(shared_data):
    objects, verbs, predicates = (
        json.loads((shared_data / f'{name}.json').read_text())
        for name in ('vcoco/objects', 'vcoco/predicates', 'vsr/predicates')
    )
    assert (objects, predicates) == (COCO_CLASSES, PREDICATES)
    assert sorted(verbs) == sorted(PREDICATES_BY_VERB.values())
