"""`mmrahp-hpt` on custom classes: the wall time of each command."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, run_command, time_in_turn
from mmrahp_hpt import PhotoClassifier
from open_clip import IMAGENET_CLASSNAMES

from mmrahp.structures.photos import find_images
from mmrahp.utils.files import get_data_dir, write_json

CLASSES = ('Forest', 'Highway', 'River', 'Pasture', 'Residential')
IMAGES_PER_CLASS, EPOCHS = 10, 2
IMAGE_COUNT = 40


def run() -> list[Row]:
    images = list(find_images([get_data_dir() / 'oxford_flowers' / 'jpg']))[-IMAGE_COUNT:]
    with tempfile.TemporaryDirectory() as name:
        directory, tuned = Path(name), Path(name, 'tuned.pth')
        hpt = partial(run_command, program='mmrahp_hpt', MMRAHP_CACHE=name)
        _link_class_directories(directory / 'images')
        write_json(
            names := directory / 'names.json', list(dict.fromkeys(IMAGENET_CLASSNAMES))[:200]
        )
        tuning = '--epochs', EPOCHS, '--work-dir', directory, '--out', tuned
        commands: dict[str, tuple] = {
            f'`tune`, {len(CLASSES) * IMAGES_PER_CLASS} images, {EPOCHS} epochs and the test': (
                'tune', directory / 'images', *tuning,
            ),
            '`classify`, one image, 5 names': ('classify', tuned, images[0]),
            f'`classify`, {IMAGE_COUNT} images, 5 names': ('classify', tuned, *images),
            '`classify`, one image, 200 new names': (
                'classify', tuned, images[0], '--classes', names,
            ),
            '`attention`, 3 classes': (
                'attention', tuned, '--classes', 'Forest,River,Highway or Road', '--language',
                get_data_dir() / 'gpt_data/description/EuroSAT.json',
                '--out', directory / 'attention.png',
            ),
            '`--help`': ('--help',),
        }  # fmt: skip
        results = {work: hpt(*arguments) for work, arguments in commands.items()}
        classifier = PhotoClassifier(tuned)
        one, eight = time_in_turn(partial(classifier, images[0]), partial(classifier, images[:8]))
    return [
        *(Row(work, result.seconds, check=result.peak) for work, result in results.items()),
        Row('`PhotoClassifier`, one image', one),
        Row('`PhotoClassifier`, each of a list of 8', eight / 8),
    ]


def _link_class_directories(root: Path) -> None:
    for name in CLASSES:
        (root / name).mkdir(parents=True)
        for path in list(find_images([get_data_dir() / 'eurosat/2750' / name]))[:IMAGES_PER_CLASS]:
            (root / name / path.name).symlink_to(path.absolute())
