"""The steps of `mmrahp predict` outside the model: decoding an image, and drawing its graph."""

import io
from itertools import islice

from benchmarks.harness import Row, time_in_turn
from PIL import Image

from mmrahp.structures.jsonl import read_graphs
from mmrahp.structures.photos import MIN_SIDE, decode_image, load_image
from mmrahp.utils.files import get_data_dir
from mmrahp.visualization.rendering import draw_graph, save_visualization


def run() -> list[Row]:
    graphs = list(islice(read_graphs(get_data_dir() / 'vrd' / 'val.jsonl'), 40))
    images = [load_image(str(graph.image)) for graph in graphs]

    def draw_graphs() -> None:
        for image, graph in zip(images, graphs):
            save_visualization(draw_graph(image, graph), io.BytesIO())

    [seconds] = time_in_turn(draw_graphs)
    drawing = Row('draw and save a ground-truth VRD graph', seconds / len(graphs))
    return [drawing, *(_time_decoding(images[0], size) for size in [(4032, 3024), (8160, 6120)])]


def _time_decoding(image: Image.Image, size: tuple[int, int]) -> Row:
    """Time the decoding of a JPEG of (width, height) ``size`` to the detector's input size."""
    image.resize(size).save(file := io.BytesIO(), 'JPEG', quality=92)
    jpeg, input_size = file.getvalue(), (MIN_SIDE, MIN_SIDE)
    seconds, baseline_seconds = time_in_turn(
        lambda: decode_image(jpeg, MIN_SIDE).image.resize(input_size),
        lambda: Image.open(io.BytesIO(jpeg)).convert('RGB').resize(input_size),
    )
    workload = f'decode a {size[0] * size[1] / 1e6:.0f}-megapixel JPEG to {MIN_SIDE} px'
    return Row(workload, seconds, 'Pillow at full size', baseline_seconds)
