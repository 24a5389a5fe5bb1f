"""VS3 and OvSGTR save memory without changing a result. These tests need no GPU."""

import copy
import re
import weakref
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.model import MMDistributedDataParallel
from torch import Tensor, distributed
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.initialization import no_init_weights

from mmrahp.engine.runner import get_dataset_vocabulary
from mmrahp.models.detectors.mmdetection.memory import BiMultiHeadAttention, enable_fused_attention
from mmrahp.registry import MODELS
from tests.test_devices import workloads
from tests.test_devices.simulated_cuda import find_tensors
from tests.test_devices.synthetic import load_full_size_config, set_image_size, write_dataset

CHECKPOINTED_HOSTS = ('vs3', 'ovsgtr')
# A batch that holds both a portrait and a landscape image of the largest size is padded to this.
MAX_PADDED_SIDE = 1344
EXPENSIVE_OPERATORS = re.compile(r'::(mm|addmm|bmm)$|convolution|deform_conv|scaled_dot_product')


@settings(max_examples=25)
@given(
    head_count=st.sampled_from([1, 4]),
    position_count=st.integers(1, 9),
    token_count=st.integers(1, 5),
    mask_names=st.sets(st.sampled_from(['attention_mask_v', 'attention_mask_l'])),
)
def test_fused_attention_equals_mmdet(head_count, position_count, token_count, mask_names):
    torch.manual_seed(0)
    reference = BiMultiHeadAttention(6, 10, 8, head_count).double().eval()
    enable_fused_attention(fused := copy.deepcopy(reference))
    vision = torch.randn(2, position_count, 6, dtype=torch.double, requires_grad=True)
    text = torch.randn(2, token_count, 10, dtype=torch.double, requires_grad=True)
    masks = dict(
        attention_mask_v=torch.arange(position_count) >= torch.tensor([[2], [9]]),
        attention_mask_l=(torch.arange(token_count) < torch.tensor([[5], [2]])).long(),
    )

    def run_layer(layer):
        outputs = layer(vision, text, **{name: masks[name] for name in mask_names})
        loss = sum(output.square().sum() for output in outputs)
        return outputs, torch.autograd.grad(loss, [vision, text, *layer.parameters()])

    torch.testing.assert_close(run_layer(fused), run_layer(reference))


def test_fused_attention_drops_out_in_training():
    enable_fused_attention(layer := BiMultiHeadAttention(6, 10, 8, 2))
    inputs = torch.randn(2, 30, 6), torch.randn(2, 20, 10)
    assert not any(map(torch.equal, layer.train()(*inputs), layer.eval()(*inputs)))


@pytest.fixture
def gloo_process_group():
    distributed.init_process_group('gloo', store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize('host', CHECKPOINTED_HOSTS)
def test_checkpointing_keeps_losses_and_gradients_under_ddp(
    host, tiny_dataset, tmp_path, gloo_process_group
):
    results, saved_bytes = [], Counter()

    def count_saved_bytes(tensor):
        saved_bytes[enabled] += tensor.nbytes
        return tensor.detach()

    for enabled in (False, True):
        cfg = workloads.load_checkpointing_config(host, enabled, tiny_dataset, tmp_path)
        original, batch = workloads.build_with_batch(cfg)
        # The EMA model and the teacher are deep copies, and must run their own weights.
        model = copy.deepcopy(original)
        wrapped = MMDistributedDataParallel(module=model, find_unused_parameters=True)
        for _ in range(2):  # DDP reports an unfinished reduction in the next step.
            with saved_tensors_hooks(count_saved_bytes, lambda tensor: tensor):
                losses = workloads.compute_losses(wrapped, batch)
            gradients = workloads.compute_gradients(model, losses)
        results.append((losses, gradients))
    assert saved_bytes[True] < 0.75 * saved_bytes[False]
    assert any('attn.v_proj' in name and values.any() for name, values in gradients.items())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


class AllocationTracker(TorchDispatchMode):
    """Records, after each operator, the bytes of the live tensors that were created under it.

    Only sizes matter, so an expensive operator returns zeros of its result's shape.
    """

    def __init__(self):
        super().__init__()
        self.storages, self.live_bytes, self.bytes_after = weakref.WeakSet(), 0, defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if EXPENSIVE_OPERATORS.search(func.name()):
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda t: t.to('meta'), (args, kwargs))
            result = func(*meta_args, **(meta_kwargs or {}))
            result = tree_map_only(Tensor, lambda t: torch.zeros_like(t, device='cpu'), result)
        else:
            result = func(*args, **(kwargs or {}))
        self.storages.update(tensor.untyped_storage() for tensor in find_tensors(args))
        for tensor in find_tensors(result):
            if (storage := tensor.untyped_storage()) not in self.storages:
                self.storages.add(storage)
                self.add_bytes(storage.nbytes())
                weakref.finalize(storage, self.add_bytes, -storage.nbytes())
        self.bytes_after[func].append(self.live_bytes)
        return result

    def add_bytes(self, byte_count):
        self.live_bytes += byte_count


def estimate_peak_bytes(cfg):
    """The peak memory of a float32 training step at the config's batch size, on the largest input.

    A step runs the same operators at any image size, and each tensor's size is close to affine in
    the pixel count. So two small steps give the memory after each operator at any size.
    """
    vocabulary = get_dataset_vocabulary(cfg.train_dataloader.dataset)
    with no_init_weights():
        model = MODELS.build(dict(cfg.model, vocabulary=vocabulary))
    for parameter in model.parameters():
        parameter.data.zero_()
    # With dropout, the CPU's attention would store the weights that CUDA's does not.
    workloads.disable_dropout(model)
    records = []
    for size in ((128, 128), (256, 128)):
        set_image_size(cfg, size)
        batch = workloads.load_batch(cfg, 1)
        model.zero_grad()
        with AllocationTracker() as tracker:
            model.parse_losses(workloads.compute_losses(model, batch))[0].backward()
        records.append(tracker.bytes_after)
    bytes_per_image = max(
        small + (large - small) * (MAX_PADDED_SIDE**2 / 128**2 - 1)
        for operator, calls in records[0].items()
        # A reshape copies at some sizes only, so the calls of a few operators do not pair up.
        if len(calls) == len(records[1][operator])
        for small, large in zip(calls, records[1][operator])
    )
    # The weights, AdamW's two moments and the EMA copy.
    state_bytes = 4 * sum(parameter.nbytes for parameter in model.parameters())
    return state_bytes + cfg.train_dataloader.batch_size * bytes_per_image


@pytest.mark.parametrize(
    ('host', 'checkpointing'),
    [
        ('vs3', True),
        pytest.param('vs3', False, marks=pytest.mark.slow),
        pytest.param('ovsgtr', True, marks=pytest.mark.slow),
        pytest.param('ovsgtr', False, marks=pytest.mark.slow),
    ],
)
def test_estimated_peak_memory_fits_only_with_checkpointing(host, checkpointing, tmp_path):
    write_dataset(tmp_path, [(128, 128)], num_hidden_layers=1)
    cfg = load_full_size_config(host, tmp_path, classifier='native')
    if not checkpointing:
        cfg.model.detector.checkpoint_activations = False
    peak_bytes = estimate_peak_bytes(cfg)
    print(f'\n{host}, checkpointing={checkpointing}: {peak_bytes / 1e9:.1f} GB')
    assert (peak_bytes < workloads.MEMORY_LIMIT_BYTES) == checkpointing
