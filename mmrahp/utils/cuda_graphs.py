"""Replaying part of a training step as CUDA graphs, where kernel launches dominate its time."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call

# Each graph keeps its inputs, outputs and gradients allocated. Further signatures run eagerly.
MAX_GRAPH_COUNT = 16
# A capture costs several eager calls, so it waits until a signature recurs.
EAGER_CALL_COUNT = 1

TensorFunction = Callable[..., Sequence[Tensor]]


class CudaGraphCache:
    """Captures one function's forward and backward pass for each signature of its inputs.

    The function must not synchronize with the host, update buffers or draw CPU random numbers.
    Besides its inputs and the module's state, it may read only tensors that stay in place; after
    replacing one, replace the cache. The graphs share their memory, so this is not thread-safe.
    """

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _CapturedFunction] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._addresses: list[int] = []

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy starts empty, since graphs refer to the memory of the original's module."""
        return type(self), ()

    def run(self, module: nn.Module, function: TensorFunction, *inputs: Tensor) -> Sequence[Tensor]:
        """Return ``function(*inputs)``, which uses the parameters and buffers of ``module``."""
        # A replay would overwrite the activations that an earlier call's backward pass needs.
        if not can_capture(inputs[0]) or any(g.awaits_backward for g in self.graphs.values()):
            return function(*inputs)
        parameters = dict(module.named_parameters())
        addresses = [tensor.data_ptr() for tensor in chain(parameters.values(), module.buffers())]
        if addresses != self._addresses:
            self.graphs, self._addresses = {}, addresses
        trainable = {name: value for name, value in parameters.items() if value.requires_grad}
        signature = (
            tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs),
            tuple(trainable),
            module.training,
            torch.is_autocast_enabled('cuda') and torch.get_autocast_dtype('cuda'),
        )
        if signature not in self.graphs:
            self._call_counts[signature] += 1
            is_full = len(self.graphs) >= MAX_GRAPH_COUNT
            if is_full or self._call_counts[signature] <= EAGER_CALL_COUNT:
                return function(*inputs)
            pool = next((graph.forward_graph.pool() for graph in self.graphs.values()), None)
            self.graphs[signature] = _CapturedFunction(module, function, inputs, trainable, pool)
        return _Replay.apply(self.graphs[signature], *inputs, *trainable.values())


def can_capture(tensor: Tensor) -> bool:
    """Whether graphs apply to this input: in training on a GPU, with ``MMRAHP_CUDA_GRAPHS=1``."""
    is_enabled = os.environ.get('MMRAHP_CUDA_GRAPHS') == '1'
    return is_enabled and tensor.is_cuda and torch.is_grad_enabled()


class _FunctionModule(nn.Module):
    """Lets ``functional_call`` substitute the parameters of ``module`` in any function."""

    def __init__(self, module: nn.Module, function: TensorFunction) -> None:
        super().__init__()
        self.module, self.forward = module, function


class _CapturedFunction:
    """The graphs of one signature, and the static tensors that they read and write.

    ``torch.cuda.make_graphed_callables`` differentiates with respect to the parameters themselves,
    which fails once DDP or an earlier step has bound their gradient nodes to the default stream.
    """

    def __init__(
        self,
        module: nn.Module,
        function: TensorFunction,
        inputs: Sequence[Tensor],
        trainable: dict[str, nn.Parameter],
        pool: Any,
    ) -> None:
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        aliases = {f'module.{name}': p.detach().requires_grad_() for name, p in trainable.items()}
        leaves = [x for x in [*self.inputs, *aliases.values()] if x.requires_grad]
        wrapper = _FunctionModule(module, function)
        self.pending_context: Callable[[], Any] = lambda: None

        def run_forward() -> Sequence[Tensor]:
            # A cached cast of a weight would be replayed without its later updates.
            is_mixed = torch.is_autocast_enabled('cuda')
            with torch.autocast('cuda', enabled=is_mixed, cache_enabled=False):
                return functional_call(wrapper, aliases, tuple(self.inputs))

        def run_backward(outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Any]:
            pairs = [pair for pair in zip(outputs, gradients) if pair[0].requires_grad]
            roots, root_gradients = zip(*pairs)
            with torch.autocast('cuda', enabled=False):
                return torch.autograd.grad(roots, leaves, root_gradients, allow_unused=True)

        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Data loading and NCCL have threads that call CUDA during a capture.
        options: dict[str, Any] = dict(capture_error_mode='thread_local')
        capture = torch.cuda.graph(self.forward_graph, pool, **options)
        # Libraries initialize lazily for each stream, which a capture does not allow.
        torch.cuda.synchronize()
        with torch.cuda.stream(capture.capture_stream):
            outputs = run_forward()
            self.output_gradients = [torch.zeros_like(output) for output in outputs if leaves]
            if leaves:
                run_backward(outputs, self.output_gradients)
        with capture:
            outputs = run_forward()
        if leaves:
            with torch.cuda.graph(self.backward_graph, self.forward_graph.pool(), **options):
                self.leaf_gradients = run_backward(outputs, self.output_gradients)
        self.outputs = [output.detach() for output in outputs]

    @property
    def awaits_backward(self) -> bool:
        return self.pending_context() is not None


class _Replay(torch.autograd.Function):
    """Its results are copies, because the next replay overwrites the static tensors."""

    @staticmethod
    def forward(ctx: Any, captured: _CapturedFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        torch._foreach_copy_(captured.inputs, tensors[: len(captured.inputs)])
        captured.forward_graph.replay()
        ctx.captured, captured.pending_context = captured, weakref.ref(ctx)
        return tuple(output.clone() for output in captured.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        captured = ctx.captured
        if captured.pending_context() is not ctx:
            raise RuntimeError('a CUDA graph allows one backward pass for each forward pass')
        torch._foreach_copy_(captured.output_gradients, gradients)
        captured.backward_graph.replay()
        captured.pending_context = lambda: None
        copies = iter(torch._foreach_mul([g for g in captured.leaf_gradients if g is not None], 1))
        results = (None if g is None else next(copies) for g in captured.leaf_gradients)
        return tuple(next(results) if is_needed else None for is_needed in ctx.needs_input_grad)
