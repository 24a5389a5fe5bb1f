"""Compares the Triton kernel with ``grid_sample``. As a script, it does so on the CPU."""

import importlib.util
from pathlib import Path

import torch
from torch.nn import functional as F

import mmrahp

# Loaded by path, since importing its package imports MMDetection, which takes many seconds.
KERNEL_PATH = Path(mmrahp.__file__).parent / 'models/detectors/mmdetection/deformable_attention.py'
SHAPES = [(5, 7), (3, 2)]


def attend_with_grid_sample(values, shapes, locations, weights):
    samples = []
    for index, level in enumerate(values.split(shapes.prod(dim=1).tolist(), dim=1)):
        maps = level.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, shapes[index].tolist())
        grid = 2 * locations[:, :, :, index].transpose(1, 2).flatten(0, 1) - 1
        sampled = F.grid_sample(maps, grid, align_corners=False)
        samples.append(sampled.unflatten(0, (len(values), -1)))
    return torch.einsum('lbhcqp,bqhlp->bqhc', torch.stack(samples), weights).flatten(2)


def assert_kernel_equals_grid_sample(device, channel_count):
    torch.manual_seed(0)
    shapes = torch.tensor(SHAPES, device=device)
    values = torch.randn(2, 41, 3, channel_count, device=device, requires_grad=True)
    # Some samples lie outside the maps.
    locations = (1.6 * torch.rand(2, 7, 3, 2, 2, 2, device=device) - 0.3).requires_grad_()
    weights = torch.rand(2, 7, 3, 2, 2, device=device, requires_grad=True)
    output_gradients = torch.randn(2, 7, 3 * channel_count, device=device)
    specification = importlib.util.spec_from_file_location('kernel', KERNEL_PATH)
    specification.loader.exec_module(kernel := importlib.util.module_from_spec(specification))
    results = []
    for attend in (kernel.attend_deformably, attend_with_grid_sample):
        outputs = attend(values, shapes, locations, weights)
        gradients = torch.autograd.grad(outputs, (values, locations, weights), output_gradients)
        results.append([outputs, *gradients])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


if __name__ == '__main__':
    assert_kernel_equals_grid_sample('cpu', 6)
