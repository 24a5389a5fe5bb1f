"""The commands that have no topic of their own, timed from process start to exit."""

import tempfile
from pathlib import Path

from benchmarks.harness import MODEL, Row, run_command

from mmrahp.structures.photos import find_images
from mmrahp.utils.files import get_data_dir


def run() -> list[Row]:
    vrd = get_data_dir() / 'vrd'
    images = list(find_images([vrd / 'images']))[:20]
    annotations = vrd / 'annotations_train.json', '--sizes', vrd / 'train_image_metadata.json'
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        commands: dict[str, tuple] = {
            "`convert`, VRD's 3,780 training images": (
                'convert', *annotations, '--skip-bad', '--out', directory / 'train.jsonl',
            ),
            '`check`, 250 images': ('check', vrd / 'val.jsonl'),
            '`prompts cluster`, 100 class names': (
                'prompts', 'cluster', '--objects', vrd / 'objects.json', '--count', 10,
                '--out', directory / 'super_entities.json',
            ),
            '`prompts show`': ('prompts', 'show', 'person', 'riding', 'horse'),
            f'`predict --model {MODEL} --draw --explain`, 20 images': (
                'predict', *images, '--model', MODEL, '--explain', '--draw', directory,
            ),
            f'`export --model {MODEL}`': (
                'export', '--model', MODEL, '--out', directory / 'model.onnx',
            ),
        }  # fmt: skip
        results = {workload: run_command(*arguments) for workload, arguments in commands.items()}
    return [Row(workload, item.seconds, check=item.peak) for workload, item in results.items()]
