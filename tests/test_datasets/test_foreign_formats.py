"""Other tools' formats, on files that hold one known graph: a mug on a desk."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmrahp import InputError
from mmrahp.cli import main
from mmrahp.datasets.formats import json_files, registry
from mmrahp.datasets.formats.detect import detect_format, open_reader
from mmrahp.datasets.formats.graphs import read_located_graphs
from mmrahp.datasets.validation import ValidationReport
from mmrahp.registry import DATASETS
from mmrahp.structures.jsonl import read_graphs

BOXES = [(96, 60, 160, 132), (32, 120, 288, 216)]
TRIPLETS = [('mug', 'on', 'desk')]
COCO = {
    'images': [{'id': 7, 'file_name': '7.jpg', 'width': 320, 'height': 240}],
    'categories': [{'id': 1, 'name': 'mug'}, {'id': 2, 'name': 'desk'}],
    'annotations': [
        {'id': 9, 'image_id': 7, 'category_id': 1, 'bbox': [96, 60, 64, 72]},
        {'id': 4, 'image_id': 7, 'category_id': 2, 'bbox': [32, 120, 256, 96]},
    ],
}
VG_MUG = {'object_id': 1, 'name': 'Mug', 'x': 96, 'y': 60, 'w': 64, 'h': 72}
VG_DESK = {'object_id': 2, 'names': ['desk', 'table'], 'x': 32, 'y': 120, 'w': 256, 'h': 96}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_image(name, size=(320, 240), **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new('RGB', size).save(name, **options)


def load_graphs(path, **options):
    return [graph for _, graph in read_located_graphs(path, options)]


def load_table(path, **options):
    report = ValidationReport()
    return open_reader(Path(path), None, options).read(report), report


def get_boxes(graph):
    return [item.box for item in graph.objects]


def write_visual_genome(relationships=None, image_ids=(7,)):
    relationships = relationships or [{'predicate': 'ON', 'subject': VG_MUG, 'object': VG_DESK}]
    images = [{'image_id': image_id, 'width': 320, 'height': 240} for image_id in image_ids]
    write_file('vg/image_data.json', images)
    write_image('vg/VG_100K_2/7.jpg')
    entries = [{'relationships': relationships, 'image_id': image_id} for image_id in image_ids]
    return write_file('vg/relationships.json', entries)


def write_reltr(predicates=('__background__', 'on')):
    relations = {'train': {'7': [[0, 1, len(predicates) - 1]]}, 'val': {}, 'test': {'8': []}}
    write_file('reltr/rel.json', relations | {'rel_categories': predicates})
    write_image('reltr/images/7.jpg')
    return write_file('reltr/train.json', COCO)


def build_region(region_id, label, shape='rectanglelabels', **value):
    sizes = {'original_width': 320, 'original_height': 240}
    value = (value or dict(x=30, y=25, width=20, height=30)) | {shape: [label]}
    return dict(id=region_id, type=shape, from_name='label', to_name='image', value=value, **sizes)


def build_relation(direction='right', labels=('on',), to_id='b'):
    return dict(type='relation', from_id='a', to_id=to_id, direction=direction, labels=labels)


REGIONS = [build_region('a', 'mug'), build_region('b', 'desk', x=10, y=50, width=80, height=40)]


def write_label_studio(results=None, url='/data/upload/1/0a1b2c3d-7.jpg'):
    write_image('studio/images/7.jpg')
    annotation = {'result': results or [*REGIONS, build_relation()], 'was_cancelled': False}
    task = {'id': 1, 'annotations': [annotation], 'data': {'image': url}}
    return write_file('studio/export.json', [task])


def write_custom_prediction(predicates=('on',), **changes):
    prediction = {
        'bbox': [[2.5 * value for value in box] for box in BOXES],
        'bbox_labels': [1, 2],
        'bbox_scores': [1.0, 0.5],
        'rel_pairs': [[0, 1]],
        'rel_labels': [1],
        'rel_scores': [0.75],
        'rel_all_scores': [[0.25, 0.75]],
    }
    info = {
        'idx_to_files': ['/home/user/custom_images/7.jpg'],
        'ind_to_classes': ['__background__', 'mug', 'desk'],
        'ind_to_predicates': ['__background__', *predicates],
    }
    write_file('run/custom_data_info.json', info)
    write_image('run/7.jpg')
    return write_file('run/custom_prediction.json', {'0': prediction | changes})


def write_yolo(labels='0 0.4 0.4 0.2 0.3\n1 0.5 0.7 0.8 0.4\n'):
    write_image('yolo/images/7.jpg')
    write_file('yolo/labels/7.txt', labels)
    return write_file('yolo/data.yaml', 'names:\n  0: mug\n  1: desk\n').parent


def write_coco_results():
    write_image('detections/7.jpg')
    write_file('detections/images.json', {key: COCO[key] for key in ('images', 'categories')})
    results = [item | {'id': None, 'score': item['id'] / 10} for item in COCO['annotations']]
    return write_file('detections/results.json', results)


RELATION_FORMATS = {
    'visual-genome': write_visual_genome,
    'reltr': write_reltr,
    'label-studio': write_label_studio,
    'custom-prediction': write_custom_prediction,
}
FORMATS = RELATION_FORMATS | {'yolo': write_yolo, 'coco-results': write_coco_results}


@pytest.mark.parametrize('format_name', FORMATS)
def test_convert_and_check_with_each_format_read_expected_graph(format_name):
    path = FORMATS[format_name]()
    assert detect_format(path) == format_name
    assert main(['check', str(path)]) == 0
    assert main(['convert', str(path), '--out', 'out.jsonl']) == 0
    (graph,) = read_graphs('out.jsonl')
    assert (Path(graph.image).is_file(), graph.width, graph.height) == (True, 320, 240)
    assert (get_boxes(graph), [item.label for item in graph.objects]) == (BOXES, ['mug', 'desk'])
    assert graph.triplets() == (TRIPLETS if format_name in RELATION_FORMATS else [])


@pytest.mark.parametrize('format_name', RELATION_FORMATS)
def test_evaluate_with_each_format_on_either_side_scores_full_recall(format_name, capsys):
    objects = [{'label': name, 'box': box} for name, box in zip(('mug', 'desk'), BOXES)]
    relations = [{'subject': 0, 'predicate': 'on', 'object': 1}]
    write_file('expected.jsonl', {'image': '7.jpg', 'objects': objects, 'relations': relations})
    paths = ['expected.jsonl', str(RELATION_FORMATS[format_name]())]
    for arguments in (paths, paths[::-1]):
        assert main(['evaluate', *arguments, '--json']) == 0
        assert '"R@50": 100.0' in capsys.readouterr().out


@pytest.mark.parametrize('format_name', FORMATS)
def test_dataset_with_each_format_yields_expected_sample(format_name):
    config = dict(
        type='SceneGraphDataset',
        data_root='./',
        ann_file=str(FORMATS[format_name]()),
        pipeline=[
            dict(type='LoadPhoto'),
            dict(type='OnePredicatePerPair'),
            dict(type='PackSceneGraph'),
        ],
    )
    if format_name == 'label-studio':
        with pytest.raises(InputError, match='put objects.txt and predicates.txt beside it'):
            DATASETS.build(config)
        config.update(format=format_name, objects=['desk', 'mug'], predicates=['on'])
    if format_name not in RELATION_FORMATS:
        with pytest.raises(InputError, match='require_relations=False'):
            DATASETS.build(config)
        config.update(require_relations=False)
    dataset = DATASETS.build(config)
    sample = dataset[0]['data_samples']
    assert [dataset.vocabulary.objects[i] for i in sample.gt_instances.labels] == ['mug', 'desk']
    assert np.allclose(sample.gt_instances.bboxes, BOXES)
    assert sample.gt_relations.pairs.tolist() == [[0, 1]] * (format_name in RELATION_FORMATS)
    assert len(dataset.vocabulary.objects) == 2


def test_register_format_with_documented_example_adds_format(monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / 'docs/datasets.md').read_text()
    source = manual.partition('## Add a format')[2].split('```python\n')[1].partition('```')[0]
    write_file('my_format.py', source)
    write_file('a.triplets', '7.jpg mug 96 60 160 132 on desk 32 120 288 216\n')
    write_image('images/7.jpg')
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(registry, '_readers', registry.get_readers())
    monkeypatch.setitem(sys.modules, 'my_format', None)
    del sys.modules['my_format']

    assert main(['convert', 'a.triplets', '--import', 'my_format', '--out', 'a.jsonl']) == 0
    (graph,) = read_graphs('a.jsonl')
    assert (graph.triplets(), get_boxes(graph), graph.width) == (TRIPLETS, BOXES, 320)
    names = dict(objects='mug, desk', predicates='on,')
    config = dict(type='SceneGraphDataset', data_root='./', ann_file='a.triplets', **names)
    assert DATASETS.build(config).table.get_label_triplets().tolist() == [[0, 1, 0]]
    with pytest.raises(ValueError, match='already registered'):
        registry.register_format('vrd')(sys.modules['my_format'].TripletReader)


def test_visual_genome_with_inline_objects_merges_by_id_and_selects_names():
    spoon, unnamed = VG_MUG | {'object_id': 3, 'name': 'spoon'}, {'object_id': 4, 'name': ' '}
    triplets = [
        (VG_MUG, 'ON', VG_DESK),
        (spoon, 'on ', VG_DESK),
        (VG_MUG, 'near', VG_DESK),
        (VG_MUG, '', VG_DESK),
        (VG_MUG | unnamed, 'on', VG_DESK),
    ]
    path = write_visual_genome([dict(subject=s, predicate=p, object=o) for s, p, o in triplets])
    table, report = load_table(path)
    assert table.vocabulary.objects == ('desk', 'mug', 'spoon')
    assert table[0].relations.tolist() == [[0, 1, 1], [2, 1, 1], [0, 1, 0]]
    assert (len(report.warnings), report.errors) == (2, [])
    assert load_graphs(path, objects='mug, desk, cat', predicates='1')[0].triplets() == TRIPLETS
    assert load_graphs(path, exclude='on,', predicates=1)[0].triplets() == [('mug', 'near', 'desk')]


def test_visual_genome_with_two_image_directories_splits_subsets():
    directory = write_visual_genome(image_ids=[1592, *range(1, 11)]).parent
    write_image('vg/VG_100K/3.jpg')
    subsets = [load_table(directory, subset=name)[0] for name in ('val', 'train', 'test')]
    assert [len(table) for table in subsets] == [1, 6, 3]
    assert {'VG_100K/3.jpg', 'VG_100K_2/7.jpg'} <= set(subsets[1].images)


def test_visual_genome_with_scene_graphs_json_skips_dangling_relations():
    relationships = [{'subject_id': 1, 'predicate': 'on', 'object_id': key} for key in (2, 99)]
    entry = {'objects': [VG_MUG, VG_DESK], 'relationships': relationships, 'image_id': 7}
    write_image('images/7.jpg')
    (graph,) = load_graphs(write_file('scene_graphs.json', [entry]))
    assert (graph.image, graph.width, graph.triplets()) == ('./images/7.jpg', 320, TRIPLETS)


def test_reltr_without_background_entry_indexes_predicates_from_zero():
    path = write_reltr(predicates=['under', 'on'])
    assert load_graphs(path.parent)[0].triplets() == TRIPLETS
    assert load_graphs(path.rename('reltr/custom.json'))[0].triplets() == TRIPLETS
    with pytest.raises(InputError, match='none of its image ids'):
        load_graphs('reltr/custom.json', subset='test')
    Path('reltr/rel.json').unlink()
    with pytest.raises(InputError, match='no rel.json .* --from coco'):
        load_graphs('reltr/custom.json')
    assert get_boxes(load_graphs('reltr/custom.json', format='coco')[0]) == BOXES


def write_coco(predicates, predicate_id=1, **changes):
    relation = {'image_id': 7, 'subject_id': 9, 'object_id': 4, 'predicate_id': predicate_id}
    document = COCO | {'rel_categories': predicates, 'rel_annotations': [relation]} | changes
    return write_file('coco.json', document)


@pytest.mark.parametrize('predicates', [['on', 'near'], ['__background__', 'on', 'near']])
def test_coco_with_plain_predicate_names_numbers_them_from_one(predicates):
    table, _ = load_table(write_coco(predicates))
    assert (table.vocabulary.predicates, table.relations.tolist()) == (('on', 'near'), [[0, 1, 0]])


def test_coco_with_plain_predicate_names_and_id_zero_raises():
    with pytest.raises(InputError, match='predicate_id 0 occurs'):
        load_table(write_coco(['on', 'near'], predicate_id=0))


@pytest.mark.parametrize(
    ('parent', 'expected'),
    [('office', ('mug', 'desk', 'background')), ('mug', ('mug', 'desk', 'background'))],
)
def test_coco_with_placeholders_and_unannotated_parents_drops_them(parent, expected):
    categories = [
        {'id': -1, 'name': '__background__'},
        {'id': 0, 'name': 'office', 'supercategory': 'none'},
        {'id': 1, 'name': 'mug', 'supercategory': 'office'},
        {'id': 2, 'name': 'desk', 'supercategory': parent},
        {'id': 3, 'name': 'background', 'supercategory': 'background'},
    ]
    table, report = load_table(write_coco(['on'], categories=categories))
    assert (table.vocabulary.objects, table.labels.tolist()) == (expected, [0, 1])
    assert report == ValidationReport()


def test_read_with_placeholder_predicate_warns_and_skips():
    table, report = load_table(write_coco(['__background__', 'on'], predicate_id=0))
    assert len(table.relations) == 0
    assert "skipped 1 relations labeled '__background__'" in report.warnings[0]


@pytest.mark.parametrize(
    ('direction', 'expected'), [('left', [(1, 0)]), ('bi', [(0, 1), (1, 0)]), ('right', [(0, 1)])]
)
def test_label_studio_with_each_direction_orders_pairs(direction, expected):
    (graph,) = load_graphs(write_label_studio([build_relation(direction, ['on', 'at']), *REGIONS]))
    actual = [(r.subject, r.object, r.predicate) for r in graph.relations]
    assert actual == [(*pair, label) for pair in expected for label in ('on', 'at')]


@pytest.mark.parametrize(
    ('shape', 'value', 'expected'),
    [
        (
            'rectanglelabels',
            dict(x=50, y=25, width=20, height=10, rotation=90),
            (136, 60, 160, 124),
        ),
        ('polygonlabels', dict(points=[[10, 50], [90, 60], [50, 90]]), (32, 120, 288, 216)),
        (
            'ellipselabels',
            dict(x=50, y=50, radiusX=10, radiusY=5, rotation=90),
            (148, 88, 172, 152),
        ),
    ],
)
def test_label_studio_with_each_shape_returns_enclosing_box(shape, value, expected):
    (graph,) = load_graphs(write_label_studio([build_region('a', 'mug', shape, **value)]))
    assert get_boxes(graph) == [expected]


def test_label_studio_with_separate_labels_joins_them_to_the_rectangle():
    results = [build_region('a', 'mug', shape) for shape in ('rectangle', 'labels', 'choices')]
    (graph,) = load_graphs(write_label_studio(results))
    assert [(item.label, item.box) for item in graph.objects] == [('mug', BOXES[0])]


@pytest.mark.parametrize(
    'url', ['/data/local-files/?d=set/day%201/7.jpg', 's3://bucket/day%201/7.jpg?signature=x']
)
def test_label_studio_with_nested_url_keeps_subdirectories(url):
    write_image('studio/images/day 1/7.jpg')
    assert load_graphs(write_label_studio(url=url))[0].image == 'studio/images/day 1/7.jpg'


def test_label_studio_with_several_annotations_selects_one():
    def build_annotation(label, **flags):
        return {'result': [build_region('a', label)], **flags}

    annotation_lists = [
        [build_annotation('new', updated_at='2025'), build_annotation('old', updated_at='2024')],
        [build_annotation('true', ground_truth=True), build_annotation('other')],
        [build_annotation('skipped', was_cancelled=True)],
    ]
    tasks = [{'annotations': items, 'data': {'url': 'a.jpg'}} for items in annotation_lists]
    table, report = load_table(write_file('export.json', tasks))
    assert [table.vocabulary.objects[label] for label in table.labels] == ['new', 'true']
    assert 'task 0: has several annotations' in report.warnings[0]
    assert 'task 2: skipped' in report.warnings[1]


@pytest.mark.parametrize(
    ('relation', 'cause'),
    [(build_relation(labels=[]), 'has no label'), (build_relation(to_id='c'), 'must link two')],
)
def test_label_studio_with_incomplete_relation_raises(relation, cause):
    with pytest.raises(InputError, match=f'export.json, task 1: the relation from a .*{cause}'):
        load_graphs(write_label_studio([*REGIONS, relation]))


def test_label_studio_with_json_min_raises():
    with pytest.raises(InputError, match='JSON-MIN'):
        load_graphs(write_file('a.json', [{'image': 'a.jpg', 'label': [REGIONS[0]['value']]}]))


@pytest.mark.parametrize(
    ('size', 'options', 'resized'),
    [
        ((1000, 200), {}, (1000, 200)),
        ((333, 500), {}, (600, 900)),
        ((64, 48), {'min_size': 75}, (100, 75)),
    ],
)
def test_custom_prediction_with_resized_boxes_restores_them(size, options, resized):
    path = write_custom_prediction(bbox=[[0, 0, *resized]] * 2)
    write_image('run/7.jpg', size)
    assert get_boxes(load_graphs(path, **options)[0]) == [(0, 0, *size)] * 2


def test_custom_prediction_with_exif_orientation_rotates_boxes():
    path, exif = write_custom_prediction(), Image.Exif()
    exif[0x0112] = 6
    write_image('run/7.jpg', exif=exif)
    (graph,) = load_graphs(path)
    assert (graph.width, graph.height, graph.objects[0].box) == (240, 320, (108, 96, 180, 160))


def test_custom_prediction_for_evaluation_adds_ranked_predicates():
    path = write_custom_prediction(
        predicates=['on', 'near'],
        bbox=[[0, 0, 90, 90]] * 3,
        bbox_labels=[1, 2, 2],
        bbox_scores=[1.0, 0.5, 0.125],
        rel_pairs=[[0, 2], [0, 1]],
        rel_labels=[2, 1],
        rel_scores=[0.75, 0.5],
        rel_all_scores=[[0.125, 0.125, 0.75], [0.25, 0.5, 0.25]],
    )

    def list_relations(predictions):
        ((_, graph),) = read_located_graphs(path, predictions=predictions)
        return [(r.object, r.predicate, r.score * 64) for r in graph.relations]

    assert list_relations(False) == [(1, 'on', 16), (2, 'near', 6)]
    assert list_relations(True) == [(1, 'on', 16), (1, 'near', 8), (2, 'near', 6), (2, 'on', 1)]


def test_custom_prediction_with_missing_input_reports_cause():
    path = write_custom_prediction()
    with pytest.raises(InputError, match='exceed 400x300.*min_size=300'):
        load_graphs(path, min_size=300)
    Path('run/7.jpg').unlink()
    with pytest.raises(InputError, match='set --images or --sizes'):
        load_graphs(path)
    assert get_boxes(load_graphs(path, sizes='320x240')[0]) == BOXES
    Path('run/custom_data_info.json').unlink()
    with pytest.raises(InputError, match='custom_data_info.json: no such file; the expected'):
        load_graphs(path)


def test_yolo_with_scores_and_polygons_returns_boxes():
    (graph,) = load_graphs(write_yolo('\ufeff0 .4 .4 .2 .3 .75\r\n\r\n1.0\t.1 .5 .9 .6 .5 .9'))
    assert (get_boxes(graph), [item.score for item in graph.objects]) == (BOXES, [0.75, None])


@pytest.mark.parametrize(
    ('entry', 'image', 'label'),
    [
        ('images/val', 'images/val/a.b.png', 'labels/val/a.b.txt'),
        ('../valid/images', 'valid/images/a.jpg', 'valid/labels/a.txt'),
        ('[val.txt]', 'images/a.jpg', 'labels/a.txt'),
        ('flat', 'flat/a.jpg', 'flat/a.txt'),
    ],
)
def test_yolo_with_each_layout_finds_subset(entry, image, label):
    config = f'path: /other/machine\ntest: ../test/images\nval: {entry}\nnames: [on, no]\n'
    path = write_file('yolo/set.yaml', config)
    write_file('yolo/val.txt', './images/a.jpg\n')
    write_file(f'yolo/{label}', '1 .4 .4 .2 .3')
    write_image(f'yolo/{image}')
    for options in ({}, {'subset': 'val'}):
        (graph,) = load_graphs(path.parent, **options)
        assert (graph.image, graph.objects[0].label) == (f'yolo/{image}', 'no')


@pytest.mark.parametrize(
    ('labels', 'cause'),
    [
        ('0 96 60 64 72', 'line 1: 96 is out of range'),
        ('\n0 .4 .4 .2', 'line 2: expected "class cx'),
        ('2 .4 .4 .2 .3', 'object id 2 is out of range'),
    ],
)
def test_yolo_with_invalid_label_file_raises(labels, cause):
    with pytest.raises(InputError, match=f'labels/7.txt: {cause}'):
        load_graphs(write_yolo(labels))


def test_yolo_with_unmatched_label_file_raises():
    write_file('yolo/labels/8.txt', '0 .4 .4 .2 .3')
    with pytest.raises(InputError, match='8.txt: no image has its name'):
        load_graphs(write_yolo())


def test_coco_results_with_several_annotation_files_requires_option():
    path = write_coco_results()
    write_file('detections/other.json', COCO)
    with pytest.raises(InputError, match='found images.json, other.json; name it with --option'):
        load_graphs(path)
    option = ['--option', 'annotations=detections/other.json']
    assert main(['convert', str(path), *option, '--out', 'out.jsonl']) == 0
    assert [item.score for item in next(read_graphs('out.jsonl')).objects] == [0.9, 0.4]


def test_coco_results_with_text_category_ids_returns_same_graph():
    path = write_coco_results()
    expected = load_graphs(path)
    results = json.loads(path.read_text())
    write_file(path, [item | {'category_id': str(item['category_id'])} for item in results])
    assert load_graphs(path) == expected


def test_box_formats_with_uppercase_suffixes_return_same_graphs():
    paths = write_coco_results(), write_yolo()
    expected = list(map(load_graphs, paths))
    Path('detections/images.json').rename('detections/images.JSON')
    Path('yolo/data.yaml').rename('yolo/data.YAML')
    assert list(map(load_graphs, paths)) == expected


@pytest.mark.parametrize('image_id', ['7', 7.0])
def test_read_with_mixed_id_types_matches_images(image_id):
    results = [item | {'image_id': image_id} for item in COCO['annotations']]
    paths = [write_file(write_coco_results(), results), write_visual_genome()]
    write_file('vg/image_data.json', [{'image_id': image_id, 'width': 640, 'height': 480}])
    coco_graph, vg_graph = (load_graphs(path)[0] for path in paths)
    assert (get_boxes(coco_graph), vg_graph.image, vg_graph.width) == (
        BOXES,
        'vg/VG_100K_2/7.jpg',
        640,
    )


def test_psg_with_openpsg_layout_simplifies_names():
    stuff = ['sky-other-merged', 'tree-merged', 'wall-brick', 'door-stuff', 'food-other-merged']
    names = dict(thing_classes=['food'], stuff_classes=stuff, predicate_classes=['over'])
    entry = dict(image_id='1', file_name='val2017/1.jpg', width=9, height=9, relations=[[0, 1, 0]])
    entry['annotations'] = [{'bbox': [1, 2, 9, 9], 'category_id': label} for label in (1, 2)]
    path = write_file('data/psg/psg.json', {'data': [entry], **names})
    write_image('data/coco/val2017/1.jpg', (9, 9))
    table, _ = load_table(path)
    assert table.vocabulary.objects[1:] == ('sky', 'tree', 'brick wall', 'door', stuff[-1])
    assert Path(table.get_image_path(0)).is_file()
    assert load_table(path, original_names=True)[0].vocabulary.objects[1:] == tuple(stuff)


def write_vg150(directory='vg', **flags):
    """Write five images with two boxes each; the second has no relation."""
    rows = np.arange(5)
    first_relation = [0, -1, 1, 2, 3]
    arrays = {
        'split': [0, 0, 0, 0, 2],
        'img_to_first_box': 2 * rows,
        'img_to_last_box': 2 * rows + 1,
        'img_to_first_rel': first_relation,
        'img_to_last_rel': first_relation,
        'boxes_1024': [[100, 100, 50, 50]] * 10,
        'labels': [[1]] * 10,
        'relationships': [[0, 1], [4, 5], [6, 7], [8, 9]],
        'predicates': [[1]] * 4,
    }
    names = {'label_to_idx': {'mug': 1}, 'predicate_to_idx': {'on': 1}}
    write_file(f'{directory}/VG-SGG-dicts.json', names)
    images = [
        dict(image_id=i, file_name=f'{c}.png', width=64, height=48) for i, c in enumerate('abcde')
    ]
    write_file(f'{directory}/image_data.json', images)
    with h5py.File(f'{directory}/VG-SGG.h5', 'w') as file:
        file.update(arrays | flags)
    return Path(directory)


@pytest.mark.parametrize(
    ('flags', 'options', 'expected'),
    [
        ({}, {}, ['cd', 'a', 'e']),
        ({}, {'require_relations': False}, ['bcd', 'a', 'e']),
        ({'split_rel': [2, 0, 0, 1, 0]}, {}, ['ce', 'd', 'a']),
        ({'split_rel': [2, 0, 0, 1, 0]}, {'split_key': 'split'}, ['cd', 'a', 'e']),
    ],
)
def test_vg150_with_split_flags_selects_subsets(flags, options, expected):
    directory = write_vg150(**flags)
    tables = [load_table(directory, subset=s, **options)[0] for s in ('train', 'val', 'test')]
    assert [table.images.tolist() for table in tables] == [
        [f'{stem}.png' for stem in stems] for stems in expected
    ]


@pytest.mark.parametrize('directory', ['vg', 'vg/stanford_filtered'])
def test_vg150_with_unmerged_image_directories_finds_images(directory):
    write_image('vg/VG_100K/a.png')
    write_image('vg/VG_100K_2/b.png')
    table, _ = load_table(write_vg150(directory))
    assert [Path(table.get_image_path(row)).is_file() for row in range(3)] == [True, True, False]


def test_vg150_without_glip_split_reports_its_source():
    with pytest.raises(InputError, match='has no array split_GLIPunseen.*OvSGTR.*vg_data.tar.gz'):
        load_table(write_vg150(), split_key='split_GLIPunseen')


def test_vrd_with_missing_file_reports_layout(capsys):
    layout = 'the expected VRD layout is annotations_NAME.json, objects.json and predicates.json'
    config = dict(
        type='VRDDataset',
        data_root='./vrd',
        ann_file='annotations_fit.json',
        pipeline=[dict(type='LoadPhoto')],
    )
    item = {'category': 0, 'bbox': [1, 9, 1, 9]}
    triplet = {'subject': item, 'predicate': 0, 'object': item | {'category': 1}}
    for name, content in (
        ('readme.txt', ''),
        ('annotations_fit.json', {'a.jpg': [triplet]}),
        ('objects.json', ['mug', 'desk']),
        ('predicates.json', ['on']),
        ('readme.txt', ''),
    ):
        with pytest.raises(InputError, match=layout):
            DATASETS.build(config)
        write_file(f'vrd/{name}', content)
    assert main(['check', 'vrd/annotations_fit.json']) == 1
    assert layout in capsys.readouterr().out


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=300),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=8,
)


@given(st.lists(JSON_VALUES, max_size=6), st.integers(1, 40), st.booleans())
def test_iter_json_items_with_any_chunk_size_matches_json_loads(
    tmp_path_factory, values, chunk_size, as_object
):
    items = [(str(index) if as_object else index, value) for index, value in enumerate(values)]
    text = json.dumps(dict(items) if as_object else values, indent=chunk_size % 3 or None)
    path = tmp_path_factory.getbasetemp() / 'items.json'
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, 'CHUNK_SIZE', chunk_size)
        assert list(json_files.iter_json_items(write_file(path, text))) == items
        for invalid_text in (text[:-1], text + ']'):
            line_count = len(text.splitlines())
            with pytest.raises(InputError, match=f'line {line_count}: not valid JSON'):
                list(json_files.iter_json_items(write_file(path, invalid_text)))
