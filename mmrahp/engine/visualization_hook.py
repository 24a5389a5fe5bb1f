"""The hook that draws validation and test samples with the Runner's visualizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook

from mmrahp.registry import HOOKS
from mmrahp.structures.photos import load_image
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard


@HOOKS.register_module()
class SceneGraphVisualizationHook(Hook):
    """Draws ground truth and prediction side by side.

    Args:
        draw: Whether to draw at all.
        interval: Rank 0 sends every ``interval``-th of its images to the visualizer's backends.
        score_thr: The minimum score of a drawn relation.
        test_out_dir: If set, testing instead writes every image of every rank to this directory,
            as ``INDEX_STEM.jpg`` with the image's index in the dataset.
        overwrite: As for `OutputGuard`.
    """

    def __init__(
        self,
        draw: bool = False,
        interval: int = 50,
        score_thr: float = 0.0,
        test_out_dir: str | None = None,
        overwrite: bool = False,
    ) -> None:
        if type(interval) is not int or interval < 1:
            raise InputError(f'the visualization interval must be a positive integer: {interval!r}')
        self.draw, self.interval, self.score_thr = draw, interval, score_thr
        self.test_out_dir, self.overwrite = test_out_dir, overwrite
        self._sample_count = 0

    def before_val(self, runner: Any) -> None:
        self._sample_count = 0

    def before_test(self, runner: Any) -> None:
        self._sample_count = 0

    def after_val_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence = ()
    ) -> None:
        for sample in outputs if self.draw else ():
            if runner.rank == 0 and self._sample_count % self.interval == 0:
                self._draw_sample(runner, sample, 'val')
            self._sample_count += 1

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence = ()
    ) -> None:
        for sample in outputs if self.draw else ():
            if self.test_out_dir is None:
                if runner.rank == 0 and self._sample_count % self.interval == 0:
                    self._draw_sample(runner, sample, 'test')
            # The sampler pads the last round with repeats, which two ranks would write at once.
            elif self._get_dataset_index(runner) < len(runner.test_dataloader.dataset):
                self._draw_sample(runner, sample, 'test', self.test_out_dir)
            self._sample_count += 1

    def _get_dataset_index(self, runner: Any) -> int:
        return self._sample_count * runner.world_size + runner.rank

    def _draw_sample(
        self, runner: Any, sample: SceneGraphSample, split: str, directory: str | None = None
    ) -> None:
        path = Path(sample.img_path)
        name = f'{self._get_dataset_index(runner):06d}_{path.stem}'
        runner.visualizer.add_datasample(
            f'{split}_{name}',
            # A pipeline without LoadPhoto does not require the image files.
            np.asarray(load_image(path)) if path.is_file() else None,
            sample,
            pred_score_thr=self.score_thr,
            out_file=directory and str(Path(directory, f'{name}.jpg')),
            step=runner.iter,
            guard=OutputGuard(self.overwrite, inputs=[path]),
        )
