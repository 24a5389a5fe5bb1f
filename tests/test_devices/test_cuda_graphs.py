"""``CudaGraphCache`` on the CPU, with a graph that records operators and replays them in place."""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmrahp.models.relation_heads import sgtr
from mmrahp.utils import cuda_graphs
from mmrahp.utils.cuda_graphs import CudaGraphCache
from tests.test_devices import workloads
from tests.test_devices.simulated_cuda import find_tensors
from tests.test_hosts.tiny import diversify_queries, load_tiny_host_config


class RecordedGraph:
    def __init__(self):
        self.calls = []

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, find_tensors(operator(*args, **kwargs))):
                if output.data_ptr() != value.data_ptr():
                    output.data.copy_(value)


class RecordingMode(TorchDispatchMode):
    """Replaces ``torch.cuda.graph``. Like it, it rejects reading a tensor's value."""

    capture_stream = None

    def __init__(self, graph, pool, capture_error_mode):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, operator
        result = operator(*args, **(kwargs or {}))
        self.graph.calls.append((operator, args, kwargs or {}, find_tensors(result)))
        return result


@pytest.fixture(autouse=True)
def use_recorded_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'CUDAGraph', RecordedGraph)
    monkeypatch.setattr(torch.cuda, 'graph', RecordingMode)
    monkeypatch.setattr(torch.cuda, 'stream', contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, 'synchronize', lambda: None)
    for module in (cuda_graphs, sgtr):
        monkeypatch.setattr(module, 'can_capture', lambda _: torch.is_grad_enabled())


@pytest.mark.filterwarnings('ignore:.*CUDA is not available')
@pytest.mark.parametrize('host', ['pe_net', 'sgtr'])
def test_replayed_steps_equal_eager_steps(host, tiny_dataset, tmp_path, monkeypatch):
    cfg = load_tiny_host_config(host, tiny_dataset, tmp_path, classifier='native')
    model, batch = workloads.build_with_batch(cfg)

    def train_steps(model):
        optimizer, results = torch.optim.SGD(model.parameters(), 1e-4), []
        for step in range(3):
            inputs = [image.roll(step, 0) for image in batch['inputs']]
            losses = workloads.compute_losses(model, dict(batch, inputs=inputs))
            results.append((losses, workloads.compute_gradients(model, losses)))
            optimizer.step()
        return results

    eager_model = copy.deepcopy(diversify_queries(model))
    actual = train_steps(model)
    assert len((model.backbone_graphs if host == 'pe_net' else model.relation_head.graphs).graphs)
    for module in (cuda_graphs, sgtr):
        monkeypatch.setattr(module, 'can_capture', lambda _: False)
    torch.testing.assert_close(actual, train_steps(eager_model), rtol=1e-2, atol=1e-3)


@pytest.mark.filterwarnings('ignore:.*CUDA is not available')
def test_cache_with_pending_backward_or_new_weights_keeps_results_correct():
    layer, cache = torch.nn.Linear(3, 1, bias=False), CudaGraphCache()
    inputs = torch.arange(12.0).view(4, 1, 3)
    sum(cache.run(layer, lambda x: [layer(x)], x)[0] for x in inputs).backward()
    assert len(cache.graphs) == 1 and not copy.deepcopy(cache).graphs
    assert layer.weight.grad.tolist() == [[18, 22, 26]]
    layer.weight = torch.nn.Parameter(torch.ones(1, 3))
    assert cache.run(layer, lambda x: [layer(x)], inputs[1])[0].item() == 12
