"""The readers on generated files with known values, and on research data if it is present."""

import json
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest

from mmrahp import InputError
from mmrahp.datasets.formats.detect import open_reader
from mmrahp.datasets.validation import ValidationReport, count_anomalies


def read_table(path, **options):
    report = ValidationReport()
    table = open_reader(path, None, options).read(report)
    report.raise_errors()
    return table


def list_graphs(table):
    return [annotation.to_graph(table.vocabulary) for annotation in table]


def save_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def test_vrd_with_official_file_matches_json_lines_copy(shared_data):
    table = read_table(shared_data / 'vrd/annotations_val.json')
    assert list_graphs(table) == list_graphs(read_table(shared_data / 'vrd/val.jsonl'))
    assert list(count_anomalies(table).values()) == [12, 0, 69, 5, 149, 49]


def test_vrd_with_official_training_file_matches_known_counts(shared_data):
    table = read_table(shared_data / 'vrd/annotations_train.json')
    assert (len(table), len(table.relations), table[0].size) == (4000, 30355, (800, 533))
    assert table[0].boxes[0].tolist() == [306, 94, 590, 175]


@pytest.fixture
def vrd_path(tmp_path):
    """Three images; `b.jpg` has two predicates on one pair, a duplicate and a self-relation."""
    cup, table = {'category': 1, 'bbox': [2, 20, 1, 10]}, {'category': 0, 'bbox': [15, 48, 0, 60]}
    triplets = [
        {'subject': cup, 'predicate': predicate_id, 'object': target}
        for predicate_id, target in ((0, table), (1, table), (0, table), (1, cup))
    ]
    annotations = {'a.jpg': triplets[:1], 'b.jpg': triplets, 'c.jpg': []}
    save_json(tmp_path / 'objects.json', ['table', 'cup'])
    save_json(tmp_path / 'predicates.json', ['on', 'near'])
    sizes = dict.fromkeys(annotations, {'width': 64, 'height': 48})
    save_json(tmp_path / 'train_image_metadata.json', sizes)
    return save_json(tmp_path / 'annotations_train.json', annotations)


def test_vrd_with_metadata_reads_sizes_and_merges_objects(vrd_path):
    annotation = read_table(vrd_path)[1]
    assert annotation.size == (64, 48)
    assert annotation.boxes.tolist() == [[1, 2, 10, 20], [0, 15, 60, 48]]
    assert annotation.relations.tolist() == [[0, 1, 0], [0, 1, 1], [0, 1, 0], [0, 0, 1]]


def test_count_anomalies_with_each_anomaly_counts_it(vrd_path):
    assert count_anomalies(read_table(vrd_path)) == {
        'images without relations': 1,
        'images listed more than once': 0,
        'duplicate triplets': 1,
        'relations from an object to itself': 1,
        'pairs with several predicates': 1,
        'boxes that exceed the image bounds': 2,
    }


def test_read_with_only_selects_listed_images(vrd_path, tmp_path):
    (tmp_path / 'list.txt').write_text('\ufeffc.jpg \r\n\r\na.jpg\r\n')
    assert (
        list_graphs(read_table(vrd_path, only=tmp_path / 'list.txt'))
        == list_graphs(read_table(vrd_path))[::2]
    )
    with pytest.raises(InputError, match='none of the images listed'):
        read_table(vrd_path, only=['missing.jpg'])


@pytest.fixture
def vg_directory(tmp_path):
    """24 images: the first has no box, the second no relation, and the last two are for testing."""
    count = 24
    first = np.arange(-1, count - 1)
    arrays = {
        'split': [0] * (count - 2) + [2, 2],
        'split_GLIPunseen': [0] * (count - 2) + [-2, 2],
        'img_to_first_box': np.maximum(2 * first, -1),
        'img_to_last_box': 2 * first + 1,
        'img_to_first_rel': np.maximum(first - 1, -1),
        'img_to_last_rel': np.maximum(first - 1, -1),
        'boxes_1024': [[10, 10, 5, 5], [1000, 500, 100, 100]] * (count - 1),
        'labels': [[2], [1]] * (count - 1),
        'relationships': [[2 * i + 1, 2 * i] for i in range(1, count - 1)],
        'predicates': [[2]] * (count - 2),
    }
    with h5py.File(tmp_path / 'VG-SGG.h5', 'w') as file:
        file.update({key: np.array(value, np.int32) for key, value in arrays.items()})
    names = {'label_to_idx': {'dog': 2, 'cat': 1}, 'predicate_to_idx': {'under': 2, 'on': 1}}
    save_json(tmp_path / 'VG-SGG-dicts.json', names)
    save_json(tmp_path / 'VG-SGG-dicts-with-attri.json', {'belongs': 'to another h5 file'})
    images = [{'image_id': i, 'width': 512, 'height': 256} for i in range(1590, 1591 + count)]
    save_json(tmp_path / 'image_data.json', images)
    return tmp_path


def test_vg150_with_encoded_boxes_truncates_scales_and_clips(vg_directory):
    graph = list_graphs(read_table(vg_directory))[2]
    assert graph.image == str(vg_directory / 'VG_100K/1593.jpg')  # 1592 is corrupted
    assert [o.box for o in graph.objects] == [(3.5, 3.5, 6, 6), (475, 225, 511, 255)]
    assert graph.triplets() == [('cat', 'under', 'dog')]


def test_vg150_with_subset_selects_images(vg_directory):
    def list_image_ids(subset, **options):
        return [
            int(name[:-4]) for name in read_table(vg_directory, subset=subset, **options).images
        ]

    assert list_image_ids('val') == [1593, 1594]
    assert list_image_ids('train') == list(range(1595, 1613))
    assert list_image_ids('test') == [1613, 1614]
    assert list_image_ids('test', split_key='split_GLIPunseen') == [1614]


def test_vg150_with_large_training_set_caps_validation_size(vg_directory, monkeypatch):
    monkeypatch.setattr('mmrahp.datasets.formats.vg150.MAX_VALIDATION_IMAGES', 1)
    assert [len(read_table(vg_directory, subset=subset)) for subset in ('val', 'train')] == [1, 19]


def test_vg150_with_invalid_files_reports_cause(vg_directory):
    with pytest.raises(InputError, match='has no array split_other'):
        read_table(vg_directory, split_key='split_other')
    with h5py.File(vg_directory / 'VG-SGG.h5', 'r+') as file:
        file['relationships'][0, 0] = 9
    with pytest.raises(InputError, match='image 1593: subject index 7 is out of range'):
        read_table(vg_directory)
    save_json(
        vg_directory / 'image_data.json',
        json.loads((vg_directory / 'image_data.json').read_text())[1:-1],
    )
    with pytest.raises(InputError, match='joined by index'):
        read_table(vg_directory)
    (vg_directory / 'VG-SGG.h5').write_bytes((vg_directory / 'VG-SGG.h5').read_bytes()[:500])
    with pytest.raises(InputError, match='not an h5 file, or truncated'):
        read_table(vg_directory)


def test_vg150_with_attribute_files_prefers_them(vg_directory):
    shutil.copy(vg_directory / 'VG-SGG.h5', vg_directory / 'VG-SGG-with-attri.h5')
    names = {'label_to_idx': {'bee': 2, 'ant': 1}, 'predicate_to_idx': {'has': 2, 'in': 1}}
    save_json(vg_directory / 'VG-SGG-dicts-with-attri.json', names)
    assert list_graphs(read_table(vg_directory))[2].triplets() == [('ant', 'has', 'bee')]


def test_vg150_with_pixel_coordinates_requires_pixel_boxes(vg_directory):
    with h5py.File(vg_directory / 'VG-SGG.h5', 'r+') as file:
        file['boxes_1024'][:] = [1500, 10, 2000, 900]
    (vg_directory / 'image_data.json').unlink()
    with pytest.raises(InputError, match='set pixel_boxes'):
        read_table(vg_directory, sizes='2048x1024')
    annotation = read_table(vg_directory, sizes='2048x1024', pixel_boxes=True)[2]
    assert (annotation.size, annotation.boxes[0].tolist()) == ((2048, 1024), [1500, 10, 2000, 900])


def test_vg150_with_official_dictionary_sorts_names_by_id(vg_directory, shared_data):
    shutil.copy(shared_data / 'formats/vg150/VG-SGG-dicts-with-attri.json', vg_directory)
    (vg_directory / 'VG-SGG.h5').rename(vg_directory / 'VG-SGG-with-attri.h5')
    vocabulary = read_table(vg_directory).vocabulary
    assert (vocabulary.objects[::149], vocabulary.predicates[30]) == (('airplane', 'zebra'), 'on')


def test_vg150_with_traffic_genome_matches_known_counts(shared_data):
    directory = shared_data / 'formats/traffic_genome'
    with pytest.raises(InputError, match='pixel_boxes'):
        read_table(directory, sizes='2048x1024')
    options = dict(sizes='2048x1024', pixel_boxes=True)
    table = read_table(directory, **options)
    assert (len(table), len(table.boxes), len(table.relations)) == (1000, 25147, 29192)
    with h5py.File(directory / 'traffic-SGG.h5') as file:
        assert np.array_equal(table.get_relation_endpoints(), file['relationships'])
    sizes = [len(read_table(directory, subset=s, **options)) for s in ('train', 'val', 'test')]
    assert sizes == [630, 70, 300]


def test_open_images_json_with_each_entry_reads_or_reports_it(tmp_path):
    entry = {
        'img_fn': 'ab12',
        'img_size': [100, 50],
        'bbox': [[1, 2, 30, 40], [5, 6, 90, 45]],
        'det_labels': [0, 1],
        'rel': [[1, 0, 1]],
    }
    path = save_json(tmp_path / 'annotations/vrd-val-anno.json', [entry])
    save_json(
        path.with_name('categories_dict.json'),
        {'obj': ['tortoise', 'football'], 'rel': ['at', 'on']},
    )
    (graph,) = list_graphs(read_table(path))
    assert (graph.image, graph.width) == (str(tmp_path / 'images/ab12.jpg'), 100)
    assert graph.triplets() == [('football', 'on', 'tortoise')]
    for change, cause in (
        ({'det_labels': [0, 2]}, 'object id 2 is out of range'),
        ({'det_labels': [0]}, 'unexpected value'),
        ({'bbox': [[1, 2, 3, None], [1, 2, 3, 4]]}, 'the box .* is not four numbers'),
        ({'bbox': [[0.1, 0.2, 0.3, 0.4]] * 2}, 'the boxes look normalized'),
        ({'bbox': [[50, 2, 30, 40]] * 2}, 'the box .* is inverted'),
    ):
        with pytest.raises(InputError, match=f'entry 1: {cause}'):
            read_table(save_json(path, [entry, entry | change]))


def test_open_images_csv_with_challenge_files_matches_known_counts(shared_data):
    path = shared_data / 'formats/openimages/challenge-2019-validation-vrd.csv'
    table = read_table(path, sizes='1000x500')
    assert (len(table), len(table.relations), len(table.vocabulary.predicates)) == (625, 1418, 9)
    first = list_graphs(table)[0]
    assert first.triplets()[0] == ('Girl', 'holds', 'Microphone')
    assert first.objects[0].box == (360.825, 66.3715, 684.831, 358.407)


@pytest.mark.parametrize('is_spreadsheet_export', [False, True])
def test_open_images_csv_with_either_dialect_scales_boxes(tmp_path, is_spreadsheet_export):
    (tmp_path / 'classes.csv').write_text('/m/01,Girl\n/m/02,Guitar\n')
    (tmp_path / 'relationships-description.csv').write_text('is,is\nholds,holds\nplays,plays\n')
    text = (
        'ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,'
        'RelationshipLabel\n'
        'ab12,/m/01,/m/02,0.1,0.5,0.2,0.8,0.25,0.75,0.5,1,holds\n'
        'ab12,/m/01,/m/02,0.1,0.5,0.2,0.8,0.25,0.75,0.5,1,plays\n'
        'ab12,/m/02,/m/wood,0.25,0.75,0.5,1,0.25,0.75,0.5,1,is\n'
    )
    if is_spreadsheet_export:
        text = text.replace(',', ';').replace('.', ',').replace('\n', '\r\n;;\r\n')
        text = f'\ufeffMy export;;\r\n{text.lower()}'
    path = tmp_path / 'vrd.csv'
    path.write_text(text)
    (graph,) = list_graphs(read_table(path, sizes='1000x500'))
    assert graph.triplets() == [('Girl', 'holds', 'Guitar'), ('Girl', 'plays', 'Guitar')]
    assert [item.box for item in graph.objects] == [(100, 100, 500, 400), (250, 250, 750, 500)]
    with pytest.raises(InputError, match='the boxes are normalized'):
        read_table(path)


def test_gqa_with_official_sample_matches_known_counts(shared_data):
    path = shared_data / 'formats/gqa/debug_sceneGraphs.json'
    gqa_objects = json.loads(path.read_text())['2375429']['objects']
    all_graphs = list_graphs(read_table(path))
    assert sum(len(graph.relations) for graph in all_graphs) == 178
    assert [o.box for o in all_graphs[0].objects] == [
        (o['x'], o['y'], o['x'] + o['w'], o['y'] + o['h']) for o in gqa_objects.values()
    ]
    assert all_graphs[0].triplets()[0] == ('pipe', 'to the left of', gqa_objects['722333']['name'])

    excluded = 'to the left of, to the right of'
    assert len(read_table(path, exclude=excluded).relations) == 178 - 146
    frequent = list_graphs(read_table(path, exclude=excluded, predicates=2))
    counts = Counter(r.predicate for graph in frequent for r in graph.relations)
    assert counts == {'near': 8, 'on top of': 7}


def test_gqa_with_exclude_and_count_keeps_most_frequent_other_predicates(tmp_path):
    predicates = ['to the left of'] * 3 + ['on'] * 2 + ['near']
    relations = [{'name': name, 'object': '2'} for name in predicates]
    objects = {
        '1': dict(name='cup', x=1, y=2, w=5, h=6, relations=relations),
        '2': dict(name='table', x=0, y=4, w=9, h=5, relations=[]),
    }
    path = save_json(tmp_path / 'gqa.json', {'7': {'width': 9, 'height': 9, 'objects': objects}})
    (graph,) = list_graphs(read_table(path, exclude='to the left of,', predicates=1))
    assert graph.triplets() == [('cup', 'on', 'table')] * 2
    assert [item.box for item in graph.objects] == [(1, 2, 6, 8), (0, 4, 9, 9)]
    with pytest.raises(InputError, match='no such predicate to exclude: left of'):
        read_table(path, exclude='left of,')


def test_gqa_with_training_file_uses_its_vocabulary(tmp_path):
    def build_scene_graphs(*names):
        objects = {n: dict(name=n, x=0, y=0, w=5, h=5, relations=[]) for n in names}
        objects[names[-1]]['relations'] = [{'name': 'on', 'object': key} for key in names[:-1]]
        return {'1': {'width': 9, 'height': 9, 'objects': objects}}

    train = read_table(
        save_json(tmp_path / 'train_sceneGraphs.json', build_scene_graphs('ant', 'bee', 'cat'))
    )
    val = read_table(
        save_json(tmp_path / 'val_sceneGraphs.json', build_scene_graphs('yak', 'bee', 'cat'))
    )
    assert val.vocabulary == train.vocabulary
    assert list_graphs(val)[0].triplets() == [('cat', 'on', 'bee')]


@pytest.mark.parametrize('base', [0, 1, 90])
def test_coco_with_any_first_id_resolves_labels(tmp_path, base):
    relation = {'id': 0, 'image_id': 5, 'subject_id': 70, 'object_id': 3, 'predicate_id': base}
    document = {
        'images': [{'id': 5, 'file_name': 'a.jpg', 'width': 64, 'height': 48}],
        'annotations': [
            {'id': 3, 'image_id': 5, 'category_id': base, 'bbox': ['1', 2, '10', 20]},
            {'id': 70, 'image_id': 5, 'category_id': base + 4, 'bbox': [5, 5, 5, 5]},
        ],
        'categories': [{'id': base + 4, 'name': ' cup '}, {'id': base, 'name': 'table'}],
        'rel_categories': [{'id': base, 'name': 'on'}],
        'rel_annotations': [relation],
    }
    path = save_json(tmp_path / '_annotations.coco.json', document)
    (graph,) = list_graphs(read_table(tmp_path))
    assert (graph.triplets(), graph.objects[0].box) == ([('cup', 'on', 'table')], (1, 2, 11, 22))
    relation['object_id'] = 4
    with pytest.raises(InputError, match='image 5: object_id 4 is out of range'):
        read_table(save_json(path, document))
    del document['rel_categories']
    with pytest.raises(InputError, match="COCO with relations format: 'rel_categories' is missing"):
        read_table(save_json(path, document))


def test_psg_with_subset_selects_images_and_drops_test_duplicates(tmp_path):
    annotations = [{'bbox': [1, 2, 9, 9], 'category_id': i} for i in (0, 1)]
    data = [
        dict(image_id=str(i), file_name=f'{i}.jpg', width=9, height=9, annotations=annotations)
        | {'relations': [[0, 1, 0]] * (2 if i else 0)}
        for i in range(5)
    ]
    names = dict(thing_classes=['cow'], stuff_classes=['grass'], predicate_classes=['eating'])
    path = save_json(tmp_path / 'psg.json', {'data': data, 'test_image_ids': ['2'], **names})
    train, val, test = (read_table(path, subset=subset) for subset in ('train', 'val', 'test'))
    assert [t.images.tolist() for t in (train, val, test)] == [
        ['3.jpg', '4.jpg'],
        ['1.jpg'],
        ['2.jpg'],
    ]
    assert list_graphs(test)[0].triplets() == [('cow', 'eating', 'grass')]
    assert len(train[0].relations) == 2
