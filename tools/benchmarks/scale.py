"""The time and peak memory of `mmrahp predict` with many images, boxes and class names."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from benchmarks.harness import MODEL, Row, run_command
from open_clip import IMAGENET_CLASSNAMES

from mmrahp import SceneGraph, SceneObject
from mmrahp.engine.checkpoint import read_checkpoint, write_checkpoint
from mmrahp.structures.jsonl import write_graphs
from mmrahp.structures.photos import find_images, load_image
from mmrahp.utils.files import get_data_dir, write_json

OBJECTS = ['person', 'street', *dict.fromkeys(IMAGENET_CLASSNAMES)]
VERBS = (
    'sitting standing lying walking running parked hanging leaning resting growing flying floating '
    'playing sleeping waiting driving riding placed stacked painted mounted grazing perched '
    'moving tied'
)
PREPOSITIONS = (
    'on in at by near under over behind beside against along across around between inside outside '
    'above below toward past'
)
PREDICATES = [' '.join(words) for words in itertools.product(VERBS.split(), PREPOSITIONS.split())]
# An input of 128 pixels. At full size, 5,000 images take half an hour, and no more memory is
# retained between images.
SMALL_GRID = 4


def run() -> list[Row]:
    images = list(find_images([get_data_dir() / 'vrd' / 'images']))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        return [*_scale_vocabulary(directory, images[0]), *_scale_image_count(directory, images)]


def _scale_vocabulary(directory: Path, image: Path) -> Iterator[Row]:
    size, boxes_path = load_image(image).size, directory / 'boxes.jsonl'
    boxes = np.sort(np.random.default_rng(0).random((100, 2, 2)), axis=1) * size
    objects = [SceneObject(name, tuple(box.ravel().tolist())) for name, box in zip(OBJECTS, boxes)]
    write_graphs(boxes_path, [SceneGraph(str(image), *size, objects, [])])
    objects_path, predicates_path = directory / 'objects.json', directory / 'predicates.json'
    options = '--model', MODEL, '--objects', objects_path, '--predicates', predicates_path
    for object_count, predicate_count in ((250, 125), (1000, 500)):
        write_json(objects_path, OBJECTS[:object_count])
        write_json(predicates_path, PREDICATES[:predicate_count])
        cache_directory = str(directory / f'cache{object_count}')
        workload = f'`{MODEL}`, {object_count:,} object classes, {predicate_count} predicates'
        for source, condition in (
            (image, 'empty feature cache'),
            (image, 'warm feature cache'),
            (boxes_path, '100 input boxes (9,900 pairs)'),
        ):
            result = run_command('predict', source, *options, MMRAHP_CACHE=cache_directory)
            yield Row(f'{workload}, {condition}', result.seconds, check=result.peak)


def _scale_image_count(directory: Path, images: list[Path]) -> Iterator[Row]:
    checkpoint, model = read_checkpoint(MODEL), directory / 'small.safetensors'
    checkpoint['config']['model']['detector']['grid'] = SMALL_GRID
    write_checkpoint(model, checkpoint)
    for count in (100, 5000):
        (source := directory / f'images{count}').mkdir()
        for index, image in zip(range(count), itertools.cycle(images)):
            (source / f'{index}.jpg').symlink_to(image.resolve())
        result = run_command('predict', source, '--model', model, '--out', f'{source}.jsonl')
        workload = f'`{MODEL}` at {32 * SMALL_GRID} px, {count:,} images'
        yield Row(workload, result.seconds, check=result.peak)
