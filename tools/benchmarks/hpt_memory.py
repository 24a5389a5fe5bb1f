"""HPT's training step at ImageNet's size, as a separate topic that measures its peak memory.

The classes repeat Flowers' names, descriptions and graphs, so ImageNet's data is not needed.
"""

from dataclasses import replace
from itertools import cycle, islice

from benchmarks.harness import Row, time_in_turn
from benchmarks.hpt import build_hpt, sample_batch
from mmrahp_hpt.datasets import BenchmarkDataset

CLASS_COUNT, BATCH_SIZE = 1000, 16


def run() -> list[Row]:
    flowers = BenchmarkDataset('oxford_flowers', 'train', dict(type='RandomView'))
    names = list(islice(cycle(flowers.classes.names), CLASS_COUNT))
    flowers.classes = replace(flowers.classes, names=names)
    model, batch = build_hpt('float32', flowers), sample_batch(flowers, BATCH_SIZE)

    def run_step() -> None:
        loss, _ = model.parse_losses(model(**batch, mode='loss'))
        loss.backward()

    [seconds] = time_in_turn(run_step, rounds=1, warm_up=False)
    return [
        Row(f'HPT training step, {CLASS_COUNT:,} classes, {BATCH_SIZE} images, float32', seconds)
    ]
