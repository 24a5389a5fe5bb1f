import json
import pickle

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.dataset import ClassBalancedDataset
from PIL import Image

from mmrahp import InputError
from mmrahp.registry import DATASETS
from mmrahp.utils.resources import configs_dir

PACK = [dict(type='PackSceneGraph')]
LOAD = [dict(type='LoadPhoto'), *PACK]


def build_record(image='a.jpg', box=(30, 20, 60, 40), label='cup', predicates=('on',), **changes):
    objects = [{'label': 'table', 'box': [0, 0, 20, 10]}, {'label': label, 'box': box}]
    relations = [{'subject': 1, 'predicate': name, 'object': 0} for name in predicates]
    record = {'image': image, 'width': 64, 'height': 48, 'objects': objects, 'relations': relations}
    return record | changes


@pytest.fixture
def build_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_DATA', str(tmp_path))
    root = tmp_path / 'custom'
    root.mkdir()
    Image.new('RGB', (64, 48), (255, 0, 0)).save(root / 'a.jpg', 'PNG')
    (root / 'objects.txt').write_text('cup\ntable\nbus\nvehicle\nbed\n')
    (root / 'predicates.txt').write_text('on\nnext to\n')

    def build_dataset(*records, pipeline=LOAD, **options):
        (root / 'train.jsonl').write_text(''.join(json.dumps(record) + '\n' for record in records))
        config = dict(type='JsonLinesDataset', data_root='custom', ann_file='train.jsonl')
        return DATASETS.build(dict(config, pipeline=pipeline, **options))

    return build_dataset


def test_dataset_with_valid_record_yields_image_and_targets(build_dataset):
    item = build_dataset(build_record(box=(30, 20, 66, 20), label=' CUP', predicates=['Next_To']))[
        0
    ]
    sample = item['data_samples']
    assert item['inputs'].shape == (3, 48, 64)
    assert item['inputs'][:, 0, 0].tolist() == [255, 0, 0]
    assert sample.gt_instances.labels.tolist() == [1, 0]
    assert sample.gt_instances.bboxes[1].tolist() == [30, 20, 64, 21]
    assert sample.ori_bboxes[1].tolist() == [30, 20, 66, 20]
    assert (sample.gt_relations.pairs.tolist(), sample.gt_relations.labels.tolist()) == (
        [[1, 0]],
        [1],
    )


def test_dataset_without_load_photo_needs_no_image_file(build_dataset):
    assert build_dataset(build_record('missing.jpg'), pipeline=PACK)[0]['inputs'] is None
    with pytest.raises(InputError, match='line 1: the size of .* is not given'):
        build_dataset(build_record('missing.jpg', width=None, height=None), pipeline=PACK)
    assert build_dataset(build_record(width=None, height=None))[0]['data_samples'].ori_shape == (
        48,
        64,
    )


@pytest.mark.parametrize(
    ('invalid_record', 'cause'),
    [
        (build_record('missing.jpg'), 'missing.jpg is missing'),
        (build_record('objects.txt'), 'not an image'),
        (build_record(label='mug'), r"'mug' is not among the objects \(objects.txt\)"),
        (build_record(predicates=['in']), "'in' is not among the predicates"),
        (build_record(box=(30, 20, 5, 5)), 'inverted'),
        (build_record(box=(20, 30, 40, 60)), 'outside the 64x48 image'),
        (build_record(width=128, height=96), 'is 64x48, but annotated as 128x96'),
        (build_record(box=(1, 1, 9, 9), width=48, height=64), 'EXIF rotation'),
    ],
)
def test_dataset_with_invalid_record_raises_on_initialization(build_dataset, invalid_record, cause):
    with pytest.raises(InputError, match=f'train.jsonl, line 2: .*{cause}'):
        build_dataset(build_record(), invalid_record)


def test_dataset_with_skip_bad_skips_invalid_records(build_dataset):
    records = (
        build_record('missing.jpg'),
        build_record(label='bed'),
        build_record(label='mug'),
        build_record(label='bus'),
    )
    dataset = build_dataset(*records, skip_bad=True)
    assert [item['data_samples'].gt_instances.labels[1] for item in dataset] == [4, 2]
    with pytest.raises(InputError, match='missing.jpg is missing'):
        build_dataset(records[0], skip_bad=True)


def test_dataset_over_object_limit_raises_or_skips(build_dataset):
    crowded = build_record(objects=build_record()['objects'] * 501)
    with pytest.raises(InputError, match='line 1: 1,002 objects, over the limit of 1,000'):
        build_dataset(crowded, build_record())
    assert (
        len(build_dataset(crowded, build_record(), skip_bad=True)[0]['data_samples'].gt_instances)
        == 2
    )
    assert len(build_dataset(crowded, build_record(), require_relations=False)) == 2


def test_dataset_with_invalid_config_reports_cause(build_dataset, tmp_path):
    with pytest.raises(InputError, match='has no option subset'):
        build_dataset(build_record(), subset='val')
    with pytest.raises(InputError, match='no such directory.*MMRAHP_DATA'):
        build_dataset(build_record(), data_root='other')
    with pytest.raises(InputError, match='no image has a relation to train on'):
        build_dataset(build_record(), novel_predicates='on,')
    (tmp_path / 'custom/objects.txt').unlink()
    with pytest.raises(InputError, match='put objects.txt and predicates.txt beside it'):
        build_dataset(build_record())


def test_dataset_with_rare_size_mismatch_scales_boxes(build_dataset):
    dataset = build_dataset(*[build_record()] * 100, build_record(width=128, height=96))
    assert dataset[100]['data_samples'].gt_instances.bboxes[1].tolist() == [15, 10, 30, 20]


def test_dataset_in_test_mode_applies_no_filter(build_dataset):
    self_relation = build_record(relations=[{'subject': 0, 'predicate': 'on', 'object': 0}])
    records = (
        build_record(predicates=()),
        self_relation,
        build_record(),
        build_record(box=(20, 10, 30, 30)),
    )
    assert len(build_dataset(*records)) == 2
    assert len(build_dataset(*records, overlapping_only=True)) == 1
    assert len(build_dataset(*records, overlapping_only=True, test_mode=True)) == 3


def test_dataset_with_novel_objects_removes_or_substitutes_them(build_dataset):
    records = build_record(label='bus'), build_record(label='bed'), build_record(label='cup')

    def list_subjects(**options):
        table = build_dataset(*records, **options).table
        return [table.vocabulary.objects[label] for label in table.get_label_triplets()[:, 0]]

    assert list_subjects(novel_objects='bus, bed') == ['cup']
    assert list_subjects(novel_objects='vg150-ovsgtr', test_mode=True) == ['bus', 'bed', 'cup']
    for record in records:
        record['objects'][0]['label'] = 'cup'  # a table is novel in that split
    assert list_subjects(novel_objects='vg150-ovsgtr') == ['vehicle', 'cup']


def test_dataset_with_indices_or_wrapper_selects_samples(build_dataset):
    records = [
        build_record(box=(x, 0, 60, 40), predicates=['on' if x else 'next to']) for x in range(9)
    ]

    def list_x1(dataset):
        return [dataset.get_data_info(i)['bboxes'][1, 0] for i in range(len(dataset))]

    assert list_x1(build_dataset(*records, indices=2)) == [0, 1]
    assert list_x1(build_dataset(*records, indices=[5, 2, 5])) == [5, 2, 5]
    assert list_x1(pickle.loads(pickle.dumps(build_dataset(*records))).get_subset([7, 3])) == [7, 3]
    assert list_x1(ClassBalancedDataset(build_dataset(*records), oversample_thr=0.5)).count(0) == 3


def test_dataset_table_after_initialization_holds_no_python_objects(build_dataset):
    """Reading a Python object changes its reference count, so a forked worker copies its page."""
    dataset = build_dataset(*[build_record()] * 50, pipeline=PACK)
    arrays = [v for v in vars(dataset.table).values() if isinstance(v, np.ndarray)]
    assert len(arrays) == len(vars(dataset.table)) - 2  # except `vocabulary` and `image_dir`
    assert not any(array.dtype.hasobject for array in [*arrays, dataset.data_list])


def test_dataset_with_augmentation_never_yields_novel_labels(build_dataset):
    augmentations = [
        dict(type=name) for name in ('RandomCrop', 'RandomFlip', 'OnePredicatePerPair')
    ]
    predicates = ['on', 'next to', 'left of', 'right of']
    records = [build_record(label=label, predicates=predicates) for label in ('cup', 'bus')] * 20

    def collect_labels(test_mode):
        dataset = build_dataset(
            *records,
            predicates=predicates,
            novel_predicates='on, left of',
            novel_objects='bus,',
            pipeline=augmentations + PACK,
            test_mode=test_mode,
        )
        samples, vocabulary = [item['data_samples'] for item in dataset], dataset.vocabulary
        objects = {vocabulary.objects[i] for s in samples for i in s.gt_instances.labels}
        return objects, {vocabulary.predicates[i] for s in samples for i in s.gt_relations.labels}

    np.random.seed(0)
    assert collect_labels(test_mode=True) == ({'table', 'cup', 'bus'}, set(predicates))
    # A flip would turn the base predicate "right of" into the novel "left of".
    assert collect_labels(test_mode=False) == ({'table', 'cup'}, {'next to', 'right of'})


def test_vrd_config_with_mmrahp_data_resolves_paths_at_run_time(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_DATA', str(tmp_path))
    (tmp_path / 'vrd/images').mkdir(parents=True)
    Image.new('RGB', (48, 64)).save(tmp_path / 'vrd/images/a.jpg')
    subject, target = ({'category': label, 'bbox': [1, 30, 2, 40]} for label in (0, 1))
    on, ride = ([{'subject': subject, 'predicate': i, 'object': target}] for i in (0, 1))
    for name, content in {
        'objects': ['person', 'bike'],
        'predicates': ['on', 'ride'],
        'annotations_fit': {'a.jpg': on + ride},
        'annotations_val': {'a.jpg': ride},
    }.items():
        (tmp_path / f'vrd/{name}.json').write_text(json.dumps(content))

    config = Config.fromfile(configs_dir() / '_base_/datasets/vrd.py')
    train, test = (DATASETS.build(config[f'{k}_dataloader'].dataset) for k in ('train', 'test'))
    assert train.get_cat_ids(0)[0] == 0
    assert test.get_cat_ids(0) == [1]
    assert test[0]['inputs'].shape == (3, 800, 600)
    assert str(tmp_path) not in config.pretty_text + str(train.metainfo)


@pytest.mark.parametrize(
    ('name', 'subset', 'count'), [('vg', 'train', 9), ('vg', 'val', 1), ('oiv6', 'test', 1)]
)
def test_base_config_with_documented_layout_builds_dataset(
    build_dataset, tmp_path, name, subset, count
):
    from mmrahp.datasets.formats.writers import write_vg150

    write_vg150(build_dataset(*[build_record()] * 10).table, None, tmp_path / 'vg')
    directory = tmp_path / 'oiv6/annotations'
    directory.mkdir(parents=True)
    (tmp_path / 'oiv6/images').symlink_to(tmp_path / 'custom')
    entry = dict(img_fn='a', img_size=[64, 48], bbox=[[0, 0, 9, 9]] * 2, det_labels=[0, 0])
    (directory / 'vrd-test-anno.json').write_text(json.dumps([entry | {'rel': [[1, 0, 0]]}]))
    (directory / 'categories_dict.json').write_text('{"obj": ["cup"], "rel": ["on"]}')

    config = Config.fromfile(configs_dir() / f'_base_/datasets/{name}.py')
    dataset = DATASETS.build(config[f'{subset}_dataloader'].dataset)
    assert len(dataset) == count
    assert dataset[0]['data_samples'].gt_relations.pairs.tolist() == [[1, 0]]
