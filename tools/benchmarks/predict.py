"""From an image file to its graph, compared with one forward pass of transformers' OWL-ViT."""

import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from benchmarks.harness import MODEL, Row, run_command, time_in_turn
from PIL import Image

from mmrahp import SceneGraphInferencer
from mmrahp.encoders.precision import get_default_device
from mmrahp.structures.photos import find_images
from mmrahp.utils.files import get_data_dir

BASELINE = 'one `transformers` OWL-ViT forward'
# The time per image is the slope between two image counts. A GPU needs a larger difference to
# exceed the variance of the startup time.
SMALL_COUNT, LARGE_COUNT = 4, 604 if torch.cuda.is_available() else 44
BASELINE_REPEATS = 10


def build_baseline(image_path: Path) -> Callable[[], object]:
    """Return a float32 forward pass with one text query, on a preprocessed image."""
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    name = 'google/owlvit-base-patch32'
    model = OwlViTForObjectDetection.from_pretrained(name).eval().to(get_default_device())
    processor = OwlViTProcessor.from_pretrained(name)
    inputs = processor(text=[['a person']], images=Image.open(image_path), return_tensors='pt')
    inputs = inputs.to(get_default_device())
    return torch.inference_mode()(lambda: model(**inputs))


def encode_large_jpeg(image_path: Path) -> bytes:
    """Return the image as a 12-megapixel JPEG, the size of a phone camera's."""
    Image.open(image_path).resize((4032, 3024)).save(file := io.BytesIO(), 'JPEG', quality=92)
    return file.getvalue()


def run() -> list[Row]:
    images = list(find_images([get_data_dir() / 'vrd' / 'images']))[-LARGE_COUNT:]
    run_baseline, inferencer = build_baseline(images[0]), SceneGraphInferencer(MODEL)
    run_predict = partial(run_command, 'predict', '--model', MODEL)
    command = f'`mmrahp predict --model {MODEL}`'

    def repeat_baseline() -> None:
        for _ in range(BASELINE_REPEATS):
            run_baseline()

    jobs = partial(run_predict, *images[:SMALL_COUNT]), partial(run_predict, *images)
    warm_up = jobs[0]()
    small, large, baseline = time_in_turn(*jobs, repeat_baseline, rounds=2, warm_up=False)
    per_image = (large - small) / (LARGE_COUNT - SMALL_COUNT)
    rows = [
        Row(f'{command}, per 640 px image', per_image, BASELINE, baseline / BASELINE_REPEATS),
        Row(f'{command}, startup', small - SMALL_COUNT * per_image, check=warm_up.peak),
    ]
    with tempfile.TemporaryDirectory() as directory:
        large_path = Path(directory, 'large.jpg')
        large_path.write_bytes(encode_large_jpeg(images[0]))
        for size, path in (('640 px', images[0]), ('12-megapixel', large_path)):
            seconds, baseline = time_in_turn(partial(inferencer, path), run_baseline, rounds=5)
            rows.append(Row(f'`{MODEL}` in Python, a {size} file', seconds, BASELINE, baseline))
        seconds = run_predict(images[0], MMRAHP_CACHE=directory).seconds
        rows.append(Row(f'{command}, first graph with an empty feature cache', seconds))
    [seconds] = time_in_turn(partial(run_command, '--help'))
    return [*rows, Row('`mmrahp --help`', seconds)]
