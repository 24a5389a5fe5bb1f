import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmrahp import InputError
from mmrahp.datasets.transforms import (
    ColorJitter,
    OnePredicatePerPair,
    PackSceneGraph,
    RandomCrop,
    RandomFlip,
    Resize,
)
from mmrahp.structures.vocabulary import Vocabulary

OBJECTS = ('red', 'green', 'blue')
PREDICATES = ('on', 'on the left of', 'On_the_Right of', 'in the front-left of')
BOXES = np.array([[4, 8, 24, 28], [30, 10, 50, 50], [60, 30, 78, 58]], float)


def make_results(*relations, novel=()):
    """A black image in which each object fills its box in its own color channel."""
    pixels = np.zeros((60, 80, 3), np.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(BOXES.astype(int)):
        pixels[y1:y2, x1:x2, channel] = 255
    return dict(
        img=Image.fromarray(pixels),
        img_id=0,
        img_path='a.jpg',
        ori_shape=(60, 80),
        img_shape=(60, 80),
        scale_factor=(1.0, 1.0),
        flip=False,
        bboxes=BOXES.copy(),
        ori_bboxes=BOXES.copy(),
        labels=np.arange(3),
        relations=np.array(relations),
        vocabulary=Vocabulary(OBJECTS, PREDICATES, novel_predicates=novel),
    )


@given(st.integers(0, 10**6))
def test_pipeline_random_augmentation_keeps_annotations_aligned(seed):
    np.random.seed(seed)
    results = make_results((0, 1, 1), (2, 1, 2))
    # The last negative has no flipped counterpart.
    results['negative_relations'] = np.array([(0, 1, 2), (2, 1, 1), (0, 1, 3)])
    transforms = (
        RandomFlip(),
        RandomCrop(0.8, 0.4),
        Resize([50, 90], 100),
        RandomFlip(),
        PackSceneGraph(),
    )
    for transform in transforms:
        results = transform(results)
    sample = results['data_samples']
    boxes, relations = sample.gt_instances.bboxes, sample.gt_relations
    assert results['inputs'].shape[1:] == sample.img_shape
    for box, label in zip(boxes, sample.gt_instances.labels):
        ys, xs = np.nonzero(results['inputs'][label].numpy() > 127)
        assert box.tolist() == pytest.approx(
            [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1
        )
    assert len(relations)
    for (subject, target), predicate in zip(relations.pairs, relations.labels):
        assert sample.gt_instances.labels[target] == 1
        assert predicate == (1 if boxes[subject, 0] < boxes[target, 0] else 2)
    negatives = sample.gt_negative_relations
    negatives = negatives[negatives.labels != 3]
    assert negatives.pairs.tolist() == relations.pairs.tolist()
    assert negatives.labels.tolist() == (3 - relations.labels).tolist()


@pytest.mark.parametrize(
    ('predicate', 'novel', 'flipped', 'expected'),
    [(0, (), True, 0), (1, (), True, 2), (3, (), False, 3), (1, PREDICATES[2:3], False, 1)],
)
def test_random_flip_directional_predicate_requires_base_counterpart(
    predicate, novel, flipped, expected
):
    results = RandomFlip(prob=1)(make_results((0, 1, predicate), novel=novel))
    assert (results['flip'], results['relations'][0, 2]) == (flipped, expected)
    assert results['bboxes'][0, 0] == (56 if flipped else 4)


@pytest.mark.parametrize(
    ('resize', 'shape'),
    [(Resize(120), (120, 160)), (Resize(120, 100), (75, 100)), (Resize(size=(40, 90)), (90, 40))],
)
def test_resize_scale_factor_recovers_original_boxes(resize, shape):
    results = resize(make_results((0, 1, 0)))
    assert results['img_shape'] == results['img'].size[::-1] == shape
    assert results['bboxes'] / (results['scale_factor'] * 2) == pytest.approx(BOXES)
    assert np.array_equal(results['ori_bboxes'], BOXES)


def test_one_predicate_per_pair_repeated_calls_sample_each_predicate():
    np.random.seed(0)
    outcomes = {
        str(
            OnePredicatePerPair()(make_results((0, 1, 0), (0, 1, 2), (1, 0, 3)))[
                'relations'
            ].tolist()
        )
        for _ in range(20)
    }
    assert outcomes == {'[[0, 1, 0], [1, 0, 3]]', '[[0, 1, 2], [1, 0, 3]]'}


def test_random_flip_negative_without_counterpart_is_dropped():
    results = make_results((0, 1, 0)) | {'negative_relations': np.array([(0, 1, 3), (0, 1, 1)])}
    assert RandomFlip(prob=1)(results)['negative_relations'].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(('prob', 'is_changed'), [(0, False), (1, True)])
def test_color_jitter_brightness_scales_pixels_within_range(prob, is_changed):
    jitter = ColorJitter(brightness=0.5, contrast=0, saturation=0, hue=0, prob=prob)
    image = Image.new('RGB', (4, 4), (100, 100, 100))
    values = {jitter({'img': image})['img'].getpixel((0, 0))[0] for _ in range(30)}
    assert (values != {100}) == is_changed
    assert min(values) >= 49 and max(values) <= 150


def test_color_jitter_without_image_returns_input():
    assert ColorJitter(prob=1)({'labels': [1]}) == {'labels': [1]}


def test_color_jitter_hue_out_of_range_raises_input_error():
    with pytest.raises(InputError, match=r'hue=0\.9'):
        ColorJitter(hue=0.9)
