"""Measure tracking on generated clips with known motion, and memory over a long video.

python tools/benchmarks/video.py tracks [IMAGE...]
python tools/benchmarks/video.py memory [--minutes 60]
"""

import argparse
import functools
import itertools
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps
from torchvision.ops import box_iou
from video_clips import Layer, render_frame, write_clip

from mmrahp import SceneGraph, SceneGraphInferencer, find_events, predict_video
from mmrahp.structures.photos import load_image
from mmrahp.utils.tables import format_markdown_table

FRAME_SIZE, CLIP_SECONDS, CLIP_FPS = (640, 480), 4, 10
SAMPLED_FPS = (2, 1, 0.5)
# In the image's own coordinates, two boxes show one object from this IoU, and two below that.
SAME_OBJECT_IOU, OTHER_OBJECT_IOU = 0.7, 0.1


def create_scenes(images: Sequence[Image.Image]) -> Iterator[tuple[str, list[Layer]]]:
    """Each image is panned over, and each pair of images moves in opposite directions."""
    for image in images:
        yield 'camera pan', [Layer(ImageOps.fit(image, (960, 640)), (0, 0), (-80, -40))]
    for pair in itertools.batched(images, 2, strict=False):
        panels = [ImageOps.fit(image, (320, 240)) for image in pair]
        paths = ((0, 0), (80, 0)), ((320, 240), (-80, 0))
        yield 'opposite motion', [Layer(panel, *path) for panel, path in zip(panels, paths)]


def locate_objects(graph: SceneGraph, layers: Sequence[Layer]) -> torch.Tensor:
    """Boxes [n, 4] relative to the layer that holds them; each layer is far from the others."""
    boxes = np.array([item.box for item in graph.objects]).reshape(-1, 4)
    indices = ((boxes[:, 1] + boxes[:, 3]) / 2 * len(layers) // FRAME_SIZE[1]).astype(int)
    origins = np.array([layer.get_position(graph.extra['time']) for layer in layers])
    return torch.from_numpy(boxes - np.tile(origins[indices], 2) + 10_000 * indices[:, None])


def count_links(graphs: Sequence[SceneGraph], layers: Sequence[Layer]) -> Counter[str]:
    """Compare the track ids of consecutive graphs with the known motion."""
    counts: Counter[str] = Counter()
    for first, second in itertools.pairwise(graphs):
        ious = box_iou(locate_objects(first, layers), locate_objects(second, layers))
        for (i, old), (j, new) in itertools.product(
            *map(enumerate, (first.objects, second.objects))
        ):
            is_same_track = old.extra['track_id'] == new.extra['track_id']
            if ious[i, j] >= SAME_OBJECT_IOU and old.label == new.label:
                counts.update(objects=1, switches=not is_same_track)
            counts['jumps'] += is_same_track and bool(ious[i, j] < OTHER_OBJECT_IOU)
    return counts


def memoize_features(inferencer: Any, size: int) -> None:
    """Extract each distinct frame's features once."""
    look = inferencer.look
    look_once = functools.lru_cache(size)(lambda *image: look(Image.frombytes('RGB', *image)))
    inferencer.look = lambda image: look_once(image.size, image.tobytes())


def measure_tracks(inferencer: Any, images: Sequence[Image.Image], path: Path) -> None:
    memoize_features(inferencer, int(CLIP_SECONDS * max(SAMPLED_FPS)))
    totals: dict[tuple[str, float], Counter[str]] = {}
    for name, layers in create_scenes(images):
        times = np.arange(CLIP_SECONDS * CLIP_FPS) / CLIP_FPS
        write_clip(path, ((t, render_frame(layers, FRAME_SIZE, t)) for t in times.tolist()))
        for fps in SAMPLED_FPS:
            graphs = list(predict_video(path, inferencer, fps=fps))
            totals.setdefault((name, fps), Counter()).update(count_links(graphs, layers))
    header = 'clips', '`--fps`', 'objects in consecutive samples', 'id switches', 'jumps'
    rows = [(*key, n['objects'], n['switches'], n['jumps']) for key, n in totals.items()]
    print(*format_markdown_table(header, rows), sep='\n')


def measure_memory(
    inferencer: Any, images: Sequence[Image.Image], path: Path, minutes: int
) -> None:
    """A slide show at 1 fps, with a cut every 10 s. The model runs once for each slide."""
    slides = [ImageOps.fit(image, (320, 240)) for image in images]
    write_clip(path, ((t, slides[t // 10 % len(slides)]) for t in range(minutes * 60)))
    references = np.array(slides, np.int16)[:, ::16, ::16]
    features = list(map(inferencer.look, slides))
    samples = {id(item): inferencer.forward(item) for item in features}
    inferencer.look = lambda image: features[
        np.abs(references - np.asarray(image)[::16, ::16]).sum(axis=(1, 2, 3)).argmin()
    ]
    inferencer.forward = lambda item, *_, **__: samples[id(item)]
    rows = []

    def record_memory(graphs: Iterator[SceneGraph]) -> Iterator[SceneGraph]:
        start = time.process_time()
        for count, graph in enumerate(graphs, 1):
            yield graph
            if count % (minutes * 10) == 0:
                pages = int(Path('/proc/self/statm').read_text().split()[1])
                megabytes = round(pages * resource.getpagesize() / 1e6)
                rows.append(
                    (
                        round(count / 60, 1),
                        megabytes,
                        round((time.process_time() - start) / count * 1e3),
                    )
                )

    graphs = predict_video(path, inferencer, draw=path.with_name('annotated.mp4'))
    print(sum(1 for _ in find_events(record_memory(graphs))), 'events')
    header = 'minutes of video', 'resident MB', 'CPU ms per sample, without the model'
    print(*format_markdown_table(header, rows), sep='\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('measurement', choices=('tracks', 'memory'))
    parser.add_argument('images', nargs='*', type=Path, help="default: four of scikit-image's")
    parser.add_argument('--minutes', type=int, default=60)
    parser.add_argument('--model')
    args = parser.parse_args()
    data = skimage.data
    sources = args.images or [
        data.astronaut(),
        data.coffee(),
        data.stereo_motorcycle()[0],
        data.camera(),
    ]
    images, inferencer = list(map(load_image, sources)), SceneGraphInferencer(args.model)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, 'clip.mp4')
        if args.measurement == 'tracks':
            measure_tracks(inferencer, images, path)
        else:
            measure_memory(inferencer, images, path, args.minutes)


if __name__ == '__main__':
    main()
