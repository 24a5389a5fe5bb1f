"""A CUDA device simulated on the CPU, which raises wherever CUDA would reject a tensor's device.

Meta and fake tensors hold no values, so they stop at the first ``nonzero``, NMS or Hungarian
matching. Here every tensor is a real CPU tensor, and a flag on its storage says that it is on the
GPU. ``device``, ``is_cuda`` and ``is_cpu`` follow the flag, so the code takes its GPU branches.
"""

import contextlib

import torch
from mmengine.logging import MMLogger
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.test_devices.synthetic import set_environment

CUDA_ATTRIBUTES = dict(device=torch.device('cuda', 0), is_cuda=True, is_cpu=False)
# These accept any device, and create no tensor.
CROSS_DEVICE_FUNCTIONS = {'copy_', '__set__', '_parse_to', '_has_compatible_shallow_copy_type'}
# Their result is on the device of the first argument; any other is read for a shape or values.
FIRST_ARGUMENT_FUNCTIONS = {
    'expand', 'expand_as', 'new_full', 'new_tensor', 'new_zeros', 'repeat', 'reshape', 'split',
    'view', 'view_as',
}  # fmt: skip
# Without `device`, they create a CPU tensor even from sizes or bounds that are on the GPU.
FACTORY_FUNCTIONS = {'arange', 'empty', 'eye', 'full', 'linspace', 'ones', 'rand', 'zeros'}
# With a GPU argument, these make the host wait, for its values or for the size of their result.
SYNCHRONIZING_FUNCTIONS = {
    '__bool__', '__float__', '__index__', '__int__', 'bincount', 'equal', 'item', 'masked_select',
    'nms', 'nonzero', 'tolist', 'unique',
}  # fmt: skip


class DeviceMismatchError(RuntimeError):
    pass


def is_on_gpu(tensor):
    return not tensor.is_mkldnn and hasattr(tensor.untyped_storage(), 'is_on_gpu')


def find_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def check_devices(name, args, tensors):
    """Apply CUDA's rules to a call that has at least one GPU tensor among its ``tensors``."""
    if name in ('numpy', '__array__'):
        raise DeviceMismatchError(f'{name}: a GPU tensor must be copied to the CPU first')
    if name in ('__getitem__', '__setitem__'):
        target, indices = args[0], [index for index in find_tensors(args[1]) if index.ndim]
        if not is_on_gpu(target) and any(map(is_on_gpu, indices)):
            raise DeviceMismatchError(f'{name}: GPU indices into a CPU tensor')
        # Assigning to a slice is a copy, and may cross devices. With tensor indices it may not.
        tensors = [target, *find_tensors(args[2:])] if indices else []
        if not any(map(is_on_gpu, tensors)):
            return
    if shapes := [tuple(t.shape) for t in tensors if t.ndim and not is_on_gpu(t)]:
        raise DeviceMismatchError(f'{name}: GPU tensors mixed with CPU tensors of shapes {shapes}')


def is_synchronizing(name, args, kwargs, tensors, to_gpu):
    """Whether a call reads GPU values, indexes by a GPU mask, or is a blocking copy."""
    if name in ('__getitem__', '__setitem__'):
        return any(
            index.dtype == torch.bool and is_on_gpu(index) for index in find_tensors(args[1])
        )
    if name in ('tensor', 'new_tensor'):
        return to_gpu
    if name in ('to', 'cpu', 'cuda'):
        return is_on_gpu(args[0]) != to_gpu and not (to_gpu and kwargs.get('non_blocking'))
    return name in SYNCHRONIZING_FUNCTIONS and any(map(is_on_gpu, tensors))


def is_launching(name, result, tensors):
    """Whether a call on the GPU computes something, unlike a view or an attribute."""
    if name == '__setitem__' or (name.endswith('_') and not name.endswith('__')):
        return True
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn]
    return any(all(t.untyped_storage() is not s for s in storages) for t in find_tensors(result))


class SimulatedCudaMode(TorchFunctionMode):
    """It counts the calls that would launch kernels, and those that would synchronize."""

    launch_count = sync_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, '__name__', '')
        if name == '__get__' and func.__self__.__name__ in CUDA_ATTRIBUTES and is_on_gpu(args[0]):
            return CUDA_ATTRIBUTES[func.__self__.__name__]
        if name in CROSS_DEVICE_FUNCTIONS:
            return func(*args, **kwargs)

        tensors = find_tensors((args, kwargs))
        if name == 'to' and args[1:] and isinstance(args[1], str | torch.device):
            if to_gpu := torch.device(args[1]).type == 'cuda':
                args = (args[0], 'cpu', *args[2:])
        elif name in ('to', 'type_as') and args[1:] and isinstance(args[1], Tensor):
            to_gpu = is_on_gpu(args[1])
        elif name in ('cpu', 'cuda'):
            to_gpu, func, args, kwargs = name == 'cuda', Tensor.cpu, args[:1], {}
        elif kwargs.get('device') is not None:
            if to_gpu := torch.device(kwargs['device']).type == 'cuda':
                kwargs['device'] = 'cpu'
        elif name in FACTORY_FUNCTIONS or (name == 'tensor' and not isinstance(args[0], Tensor)):
            to_gpu = False
        elif name in FIRST_ARGUMENT_FUNCTIONS:
            to_gpu = is_on_gpu(tensors[0])
        elif to_gpu := any(map(is_on_gpu, tensors)):
            check_devices(name, args, tensors)
            to_gpu = is_on_gpu(args[0]) if name == '__getitem__' else True

        if name == 'mm' and (dtype := kwargs.pop('out_dtype', None)):  # Only CUDA has this option.
            args = [operand.to(dtype) for operand in args]
        result = func(*args, **kwargs)
        self.sync_count += is_synchronizing(name, args, kwargs, tensors, to_gpu)
        self.launch_count += to_gpu and is_launching(name, result, tensors)
        if to_gpu or any(map(is_on_gpu, tensors)):
            return self.set_device(result, to_gpu, tensors)
        return result

    @staticmethod
    def set_device(result, to_gpu, inputs):
        """Flag ``result``; copy it first if it shares storage with an input of another device."""
        if isinstance(result, Tensor) and any(
            is_on_gpu(tensor) != to_gpu and tensor.untyped_storage() is result.untyped_storage()
            for tensor in inputs
        ):
            result = result.clone()
        if to_gpu:
            for tensor in find_tensors(result):
                tensor.untyped_storage().is_on_gpu = True
        return result


@contextlib.contextmanager
def simulate_cuda():
    """Make the simulated GPU the default device. It computes in float32. Yields the mode."""
    MMLogger.get_current_instance()  # Creating the first logger queries the real GPUs.
    variables = dict(MMRAHP_PRECISION='float32', MMRAHP_CUDA_GRAPHS=0, MMRAHP_TRITON=0)
    with set_environment(**variables) as patch, SimulatedCudaMode() as mode:
        patch.setattr(torch.cuda, 'is_available', lambda: True)
        yield mode


def create_operands():
    """A CPU vector, a GPU vector, CPU indices and GPU indices."""
    return torch.ones(3), torch.ones(3, device='cuda'), torch.arange(2), torch.arange(2).cuda()


# Expression of `create_operands()` -> the device type of its result, or None if CUDA raises.
# The tests compare both the simulated and a real GPU with this table.
CUDA_RULES = {
    'gpu + gpu': 'cuda',
    'gpu + cpu': None,
    'gpu * cpu.sum()': 'cuda',
    'cpu * gpu.sum()': None,
    'torch.cat([gpu, cpu])': None,
    'torch.where(gpu > 0, gpu, cpu)': None,
    'gpu[cpu_indices]': 'cuda',
    'cpu[gpu_indices]': None,
    'cpu[: gpu_indices[1]]': 'cpu',
    'gpu.gather(0, cpu_indices)': None,
    'gpu.__setitem__(slice(2), cpu[:2]) or gpu': 'cuda',
    'gpu.__setitem__(gpu_indices, cpu[:2]) or gpu': None,
    'cpu.copy_(gpu)': 'cpu',
    'gpu.numpy()': None,
    'torch.from_numpy(gpu.cpu().numpy())': 'cpu',
    '(gpu.cpu(), gpu)[1]': 'cuda',
    '(cpu.to(gpu), cpu)[1]': 'cpu',
    'cpu.to(gpu)[1:]': 'cuda',
    'gpu.max(dim=0).indices': 'cuda',
    'gpu.new_tensor([1, 2])': 'cuda',
    'cpu.expand_as(gpu)': 'cpu',
    'torch.zeros_like(gpu)': 'cuda',
    'torch.arange(gpu_indices[1])': 'cpu',
    'torch.tensor([1.0], device=gpu.device)': 'cuda',
    'torch.nn.Linear(3, 1)(gpu)': None,
    'torch.nn.Linear(3, 1).to(gpu.device)(gpu)': 'cuda',
}


def evaluate_rule(expression):
    """The device type of an expression of ``CUDA_RULES``, or None if it raises."""
    operands = dict(zip(('cpu', 'gpu', 'cpu_indices', 'gpu_indices'), create_operands()))
    try:
        return eval(expression, {'torch': torch, **operands}).device.type
    except RuntimeError, TypeError:
        return None
