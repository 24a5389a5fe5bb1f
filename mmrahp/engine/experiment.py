"""The driver of multi-run experiments: finished runs are skipped, and interrupted runs resume."""

import copy
import sys
import uuid
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmrahp.utils.files import read_json, write_json


class ExperimentDriver:
    """Trains and tests configs, each in its ``work_dir``, and logs to standard error.

    The caller gives each distinct config its own ``work_dir``. Under ``torchrun``, every rank must
    make the same calls. A subclass may override ``run_training`` and ``run_test`` to use other
    processes. Torch is imported on first use, so reading finished runs does not load it.
    """

    def train(self, cfg: Config) -> Path | None:
        """Return the final checkpoint, training first if needed; None without ``train_cfg``."""
        from mmrahp.engine.checkpoint import find_last_checkpoint

        if not (train_cfg := cfg.get('train_cfg')):
            return None
        unit = 'epoch' if train_cfg.get('max_epochs') else 'iter'
        checkpoint = Path(cfg.work_dir, f'{unit}_{train_cfg.get(f"max_{unit}s")}.pth')
        if not _is_written(checkpoint):
            self.run_training(cfg)
            _synchronize_ranks()
        # The checkpoint hook may have a custom `filename_tmpl`.
        return checkpoint if checkpoint.is_file() else find_last_checkpoint(cfg.work_dir)

    def test(self, cfg: Config, metrics_path: Path, **metadata: Any) -> dict[str, Any]:
        """Return ``metadata`` and the metrics, which ``metrics_path`` stores for later calls."""
        if not _is_written(metrics_path):
            metrics = self.run_test(cfg, self.train(cfg))
            from mmengine.dist import is_main_process

            if is_main_process():
                write_json(metrics_path, metadata | metrics)
            _synchronize_ranks()
        return read_json(metrics_path)

    def run_training(self, cfg: Config) -> None:
        """Train, from the last checkpoint in ``cfg.work_dir`` if there is one."""
        from mmrahp.engine.runner import Runner

        with redirect_stdout(sys.stderr):
            Runner.for_training(_create_runner_config(cfg)).train()

    def run_test(self, cfg: Config, checkpoint: Path | None) -> dict[str, Any]:
        from mmrahp.engine.runner import Runner

        with redirect_stdout(sys.stderr):
            return Runner.for_testing(_create_runner_config(cfg), checkpoint).test()


def format_mean(mean: float, std: float | None = None) -> str:
    """A table cell for the mean over seeds; ``std`` is None for a single run."""
    return f'{mean:.2f}' if std is None else f'{mean:.2f} ± {std:.2f}'


def _create_runner_config(cfg: Config) -> Config:
    cfg = copy.deepcopy(cfg)
    # MMEngine keeps one logger and one message hub for each experiment name.
    cfg.update(resume=True, experiment_name=uuid.uuid4().hex)
    return cfg


def _is_written(path: Path) -> bool:
    """All ranks check ``path`` before any can write it, so all take the same branch."""
    is_written = path.is_file()
    _synchronize_ranks()
    return is_written


def _synchronize_ranks() -> None:
    # A process that has not imported torch is in no process group.
    if 'torch' in sys.modules:
        from mmengine.dist import barrier

        barrier()
