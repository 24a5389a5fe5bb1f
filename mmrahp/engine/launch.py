"""Joining the process group (NCCL on GPUs, gloo on CPUs), and preparing a process's work."""

import os
from datetime import timedelta

import torch
from mmengine.model import (
    MMDistributedDataParallel,
    convert_sync_batchnorm,
    revert_sync_batchnorm,
)
from torch import distributed, nn

from mmrahp.encoders.precision import get_default_device
from mmrahp.utils.errors import InputError

SLURM_NAMES = {'RANK': 'SLURM_PROCID', 'LOCAL_RANK': 'SLURM_LOCALID', 'WORLD_SIZE': 'SLURM_NTASKS'}
# Ranks wait for the one that encodes a prompt bank, which can take an hour on a CPU.
TIMEOUT = timedelta(hours=2)
MAX_WORKER_COUNT = 4


def join_process_group(launcher: str) -> None:
    """``launcher`` is 'none', 'pytorch' (torchrun) or 'slurm' (srun, with ``MASTER_ADDR`` set)."""
    if launcher == 'none' or distributed.is_initialized():
        return
    if launcher == 'slurm':
        os.environ.update({name: os.environ[source] for name, source in SLURM_NAMES.items()})
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
    distributed.init_process_group('nccl' if torch.cuda.is_available() else 'gloo', timeout=TIMEOUT)


def leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def configure_workers(dataloader: dict) -> dict:
    """Resolve ``num_workers='auto'``, the default: workers on a GPU, and none on the CPU.

    On the CPU they would compete with the model for cores, and keep a stale copy of its weights.
    """
    if dataloader.get('num_workers', 'auto') != 'auto':
        return dataloader
    if not torch.cuda.is_available():
        return {**dataloader, 'num_workers': 0}
    count = min(MAX_WORKER_COUNT, os.process_cpu_count() or 1)
    # Without its own generator, a persistent loader draws from the global one in its first epoch
    # only, so a resumed run would differ.
    defaults = dict(persistent_workers=True, pin_memory=True, generator=torch.Generator())
    return {**defaults, **dataloader, 'num_workers': count}


def prepare_model(model: nn.Module, sync_bn: str | None, is_distributed: bool) -> nn.Module:
    """Move the model to this process's device, and apply the config's ``sync_bn``."""
    device = get_default_device()
    model = model.to(device)
    if sync_bn not in (None, 'torch', 'mmcv'):
        raise InputError(f"sync_bn must be 'torch', 'mmcv' or None, not {sync_bn!r}")
    if not is_distributed:
        return revert_sync_batchnorm(model)
    if sync_bn and device.type != 'cuda':
        raise InputError(f'sync_bn={sync_bn!r} needs GPUs; set sync_bn=None for CPU processes')
    # MMCV's SyncBatchNorm computes the same statistics, but needs its compiled operators.
    return convert_sync_batchnorm(model, 'torch') if sync_bn else model


def wrap_distributed(model: nn.Module, find_unused_parameters: bool) -> nn.Module:
    """Wrap the model in DDP, which rejects one without trainable parameters."""
    if not any(weight.requires_grad for weight in model.parameters()):
        return model
    device = get_default_device()
    return MMDistributedDataParallel(
        module=model,
        device_ids=[device] if device.type == 'cuda' else None,
        forward_sync_buffers=False,
        find_unused_parameters=find_unused_parameters,
        gradient_as_bucket_view=True,
    )
