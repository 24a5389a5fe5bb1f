"""A hook that a config imports through ``custom_imports``."""

import json
import time
from pathlib import Path
from statistics import median

import torch
from mmengine.hooks import Hook

from mmrahp.registry import HOOKS


@HOOKS.register_module()
class GpuBudgetHook(Hook):
    """Makes CUDA's allocator fail past ``limit_bytes``, and writes the run's ``usage.json``."""

    # LoggerHook resets the peak statistics, so this hook must read them first.
    priority = 'HIGHEST'

    def __init__(self, limit_bytes):
        self.limit_bytes, self.peak_bytes, self.step_seconds = limit_bytes, 0, []

    def before_run(self, runner):
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, self.limit_bytes / total_bytes))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.start_time = time.perf_counter()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        torch.cuda.synchronize()
        self.step_seconds.append(time.perf_counter() - self.start_time)
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated())

    def after_train(self, runner):
        usage = dict(
            backend=torch.distributed.get_backend(),
            peak_gb=round(self.peak_bytes / 1e9, 1),
            step_ms=round(1000 * median(self.step_seconds[1:])),
            sync_bn_count=sum(
                isinstance(m, torch.nn.SyncBatchNorm) for m in runner.model.modules()
            ),
        )
        Path(runner.work_dir, 'usage.json').write_text(json.dumps(usage))
