import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler
from mmrahp_hpt.benchmarks import DATASETS
from mmrahp_hpt.datasets import BenchmarkDataset, CenterView, ClassFolders, FullBatchSampler
from mmrahp_hpt.datasets.dataset import sample_shots, select_class_subset
from mmrahp_hpt.datasets.layouts import Sample, SplitData

from mmrahp.utils.errors import InputError

TRANSFORM = dict(type='CenterView')


def list_labeled_directories(dataset):
    return [(path.parent.name, dataset.classes.names[label]) for path, label in dataset.samples]


@pytest.mark.parametrize(
    ('name', 'classes', 'images', 'first_new'),
    [('eurosat', 5, [4200, 3900], 'Pasture Land'), ('oxford_flowers', 51, None, 'wild pansy')],
)
def test_benchmark_with_research_data_has_published_split_sizes(
    shared_data, monkeypatch, name, classes, images, first_new
):
    monkeypatch.setenv('MMRAHP_DATA', str(shared_data))
    train = BenchmarkDataset(name, 'train', TRANSFORM, 'base', shots=16)
    assert Counter(label for _, label in train.samples) == dict.fromkeys(range(classes), 16)
    base, new = (BenchmarkDataset(name, 'test', TRANSFORM, subset) for subset in ('base', 'new'))
    assert [len(base), len(new)] == images if images else len(base) + len(new) == 2463
    assert new.classes.names[0] == first_new
    assert len(new.classes.get_descriptions(5)) == classes


@given(st.lists(st.integers(0, 4), min_size=1), st.integers(1, 5), st.integers(0, 9))
def test_sample_shots_with_seed_is_repeatable_and_capped_per_class(labels, shots, seed):
    samples = [Sample(Path(str(index)), label) for index, label in enumerate(labels)]
    sampled = sample_shots(samples, shots, seed)
    assert sampled == sample_shots(samples, shots, seed)
    assert len(set(sampled)) == len(sampled) and set(sampled) <= set(samples)
    expected = {label: min(shots, count) for label, count in Counter(labels).items()}
    assert Counter(label for _, label in sampled) == expected


def test_sample_shots_with_seed_matches_random_sample():
    samples = [Sample(Path(str(index)), 1 - index // 20) for index in range(40)]
    random.seed(3)
    assert sample_shots(samples, 4, 3) == random.sample(samples[:20], 4) + random.sample(
        samples[20:], 4
    )


def test_class_subset_with_odd_count_puts_middle_class_in_base():
    split_data = SplitData(list('abc'), [Sample(Path(name), i) for i, name in enumerate('abc')])
    assert select_class_subset(split_data, 'base').names == ['a', 'b']
    assert select_class_subset(split_data, 'new') == (['c'], [(Path('c'), 0)])


def test_benchmark_with_imagenet_layouts_assigns_labels(imagenet_layouts):
    _, names = imagenet_layouts
    train = BenchmarkDataset('imagenet', 'train', TRANSFORM, shots=2)
    assert (list(train.classes.names), len(train)) == (names, 22)
    for name in ('imagenet', 'imagenet_sketch'):
        assert list_labeled_directories(BenchmarkDataset(name, 'test', TRANSFORM))[10] == (
            'n00000010',
            'tabby cat',
        )
    numbered = list_labeled_directories(BenchmarkDataset('imagenetv2', 'test', TRANSFORM))
    assert numbered == [(str(label), name) for label, name in enumerate(names)]
    assert BenchmarkDataset('imagenet_a', 'test', TRANSFORM).classes.names == (
        'sea lion',
        'jay',
        'ox',
    )
    assert [label for _, label in BenchmarkDataset('imagenet_r', 'test', TRANSFORM).samples] == [
        0,
        1,
    ]
    with pytest.raises(InputError, match="no split 'train'"):
        BenchmarkDataset('imagenet_r', 'train', TRANSFORM)


def test_benchmark_with_flat_imagenet_val_reports_layout(tmp_path, monkeypatch, write_images):
    monkeypatch.setenv('MMRAHP_DATA', str(tmp_path))
    write_images(tmp_path / 'imagenet/images/val', 2, '.JPEG')
    with pytest.raises(InputError, match='val: has no class directories; .* val/<synset>/<image>'):
        BenchmarkDataset('imagenet', 'test', TRANSFORM)


def test_benchmark_with_aircraft_layout_assigns_labels(tmp_path, monkeypatch, write_images):
    monkeypatch.setenv('MMRAHP_DATA', str(tmp_path))
    directory = tmp_path / 'fgvc_aircraft'
    image_paths = write_images(directory / 'images', 2)
    (directory / 'variants.txt').write_bytes(b'\xef\xbb\xbfF/A-18\r\nCessna 172\r\n\r\n')
    (directory / 'images_variant_test.txt').write_text('0 Cessna 172\n1 F/A-18\n')
    dataset = BenchmarkDataset('fgvc_aircraft', 'test', TRANSFORM)
    assert dataset.samples == [(image_paths[0], 1), (image_paths[1], 0)]
    assert dataset.classes.format_prompts()[0] == 'a photo of a F/A-18, a type of aircraft.'


@pytest.mark.parametrize('name', [n for n in DATASETS if DATASETS[n].layout == 'split_file'])
def test_benchmark_with_split_file_reads_and_validates_it(
    tmp_path, monkeypatch, write_images, name
):
    monkeypatch.setenv('MMRAHP_DATA', str(tmp_path))
    directory = tmp_path / DATASETS[name].directory
    image_paths = write_images(directory / DATASETS[name].image_dir / 'x', 2)
    with pytest.raises(InputError, match='split_zhou_.*no such file'):
        BenchmarkDataset(name, 'test', TRANSFORM)
    path = directory / f'split_zhou_{DATASETS[name].title}.json'
    rows = dict(train=[['x/0.jpg', 1, 'Eye_Makeup']], val=[['x/9.jpg', 0, 'b']])
    path.write_text(json.dumps(dict(rows, test=[['x/1.jpg', 0, 'b']])))
    dataset = BenchmarkDataset(name, 'train', TRANSFORM)
    assert (dataset.classes.names, dataset.samples) == (('b', 'Eye Makeup'), [(image_paths[0], 1)])
    with pytest.raises(InputError, match='9.jpg: no such image'):
        BenchmarkDataset(name, 'val', TRANSFORM)
    path.write_text(json.dumps(dict(rows, test=[['x/1.jpg', 0, 'c']])))
    with pytest.raises(InputError, match='each with one name'):
        BenchmarkDataset(name, 'test', TRANSFORM)


def test_custom_dataset_without_test_directory_splits_independently_of_seed(tmp_path, write_images):
    for name, count in {'bus': 10, 'train': 2, 'Tram_car': 1, '.hidden': 1, '__MACOSX': 1}.items():
        write_images(tmp_path / name, count, '.PNG')
    (tmp_path / 'bus' / 'Thumbs.db').write_text('')
    test = ClassFolders(tmp_path, 'test', TRANSFORM)
    assert test.classes.names == ('Tram car', 'bus', 'train')
    assert [label for _, label in test.samples] == [1, 1, 2]
    for seed in (1, 2):
        train = ClassFolders(tmp_path, 'train', TRANSFORM, seed=seed)
        assert len(train) == 10 and not set(train.samples) & set(test.samples)


def test_custom_dataset_with_test_directory_matches_normalized_names(tmp_path, write_images):
    for directory in ('Train/cat', 'Train/sea_lion', 'valid/Sea Lion'):
        write_images(tmp_path / directory, 1)
    assert list_labeled_directories(ClassFolders(tmp_path, 'test', TRANSFORM)) == [
        ('Sea Lion', 'sea lion')
    ]


@pytest.mark.parametrize(
    ('directories', 'cause'),
    [
        ({'sea lion': 2, 'Sea_Lion': 2}, 'name the same class'),
        ({'cat': 2}, 'at least two class directories'),
        ({'.': 2}, 'found none'),
        ({'cat': 2, 'dog': 0}, 'no (photo|image)s'),
        ({'cat': 1, 'dog': 1}, 'test split is empty'),
        ({'train/cat': 1, 'train/dog': 1, 'test/cow': 1}, 'no such class'),
    ],
)
def test_custom_dataset_with_invalid_layout_raises(tmp_path, write_images, directories, cause):
    for name, count in directories.items():
        write_images(tmp_path / name, count)
    with pytest.raises(InputError, match=cause):
        ClassFolders(tmp_path, 'train', TRANSFORM)


def test_batch_sampler_with_incomplete_batch_keeps_it_only_if_single():
    assert list(FullBatchSampler(range(5), 2)) == [[0, 1], [2, 3]]
    assert list(FullBatchSampler(range(3), 8)) == [[0, 1, 2]]


@pytest.mark.filterwarnings('ignore:.*fork:DeprecationWarning')
def test_workers_augment_by_epoch_whatever_their_count(tmp_path, write_images):
    for name in ('cat', 'dog'):
        write_images(tmp_path / name, 3)
    dataset = ClassFolders(tmp_path, 'train', dict(type='RandomView', size=8))

    def load_epochs(worker_count, epochs):
        sampler = DefaultSampler(dataset, shuffle=False, seed=1)
        options = dict(persistent_workers=True, multiprocessing_context='fork')
        loader = torch.utils.data.DataLoader(
            dataset, batch_sampler=FullBatchSampler(sampler, 2), num_workers=worker_count, **options
        )
        for epoch in epochs:
            sampler.set_epoch(epoch)
            yield torch.cat([batch['inputs'] for batch in loader])

    (first, second), [resumed] = load_epochs(1, [0, 1]), load_epochs(2, [1])
    assert second.equal(resumed) and not second.equal(first)


def test_center_transform_with_extreme_aspect_ratio_crops_center():
    strip = np.zeros((1, 100_001), np.uint8)
    strip[0, 50_000] = 200
    assert CenterView()(strip).unique().tolist() == [200]
