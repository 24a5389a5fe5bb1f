"""What must hold on a GPU, with random weights of the real architectures and generated images.

Nothing is downloaded. The other tests run with the GPU hidden; docs/gpu.md describes both.
"""

import contextlib
import copy
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from mmrahp_hpt import PhotoClassifier
from mmrahp_hpt.cli import main as run_hpt_command
from PIL import Image
from torch.overrides import TorchFunctionMode

from mmrahp import SceneGraphInferencer
from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.precision import autocast
from mmrahp.engine.amp import enable_amp
from mmrahp.engine.checkpoint import read_checkpoint
from mmrahp.models.classifiers.scoring import HierarchicalScorer
from mmrahp.structures.jsonl import read_graphs
from mmrahp.utils import cuda_graphs
from mmrahp.utils.cuda_graphs import CudaGraphCache
from tests.test_devices import synthetic, workloads
from tests.test_devices.deformable_check import assert_kernel_equals_grid_sample
from tests.test_devices.simulated_cuda import CUDA_RULES, evaluate_rule
from tests.test_hosts.tiny import CONFIGS, HOSTS, compute_recall, load_tiny_host_config, train_model
from tests.test_models.test_scoring import build_ragged_bank, draw_unit_vectors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')

ROOT = CONFIGS.parents[1]
# Against the CPU's float32. Rounding may change a matching or a top-k, and with it the gradient.
MAX_ERRORS = dict(float32=dict(gradient=0.02, other=2e-3), bfloat16=dict(gradient=0.3, other=0.05))
LIKE_FUNCTIONS = (torch.rand_like, torch.randn_like, torch.randint_like)


@pytest.fixture(scope='module', autouse=True)
def use_random_encoders(tmp_path_factory):
    directory = tmp_path_factory.mktemp('models')
    for architecture in ('ViT-B-32-quickgelu', 'ViT-B-16-quickgelu'):
        synthetic.write_clip(directory, architecture)
    synthetic.write_owlvit(directory)
    with synthetic.set_environment(
        MMRAHP_MODELS=directory, MMRAHP_CACHE=directory / 'cache', HF_HUB_OFFLINE=1
    ):
        yield


@pytest.fixture(scope='module')
def dataset(tmp_path_factory):
    """A landscape and a portrait image, which the configs enlarge to their maximum size."""
    sizes = [(500, 300), (300, 500)] * 4
    return synthetic.write_dataset(tmp_path_factory.mktemp('dataset'), sizes, box_count=12)


@pytest.fixture(scope='module')
def tiny_dataset(tmp_path_factory):
    return synthetic.write_tiny_dataset(tmp_path_factory.mktemp('tiny_dataset'))


class CpuRandomMode(TorchFunctionMode):
    """Draws random tensors on the CPU, so that one seed samples the same pairs on any device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.rand, torch.randn, torch.randint, torch.randperm):
            device = kwargs.pop('device', 'cpu')
            return func(*args, **kwargs).to(device)
        if func in LIKE_FUNCTIONS:
            return func(args[0].cpu(), *args[1:], **kwargs).to(args[0].device)
        if func is torch.Tensor.exponential_:
            return args[0].copy_(func(args[0].cpu()))
        return func(*args, **kwargs)


@contextlib.contextmanager
def select_backend(device_type, precision, cache_directory):
    """Build and run models on one device, with no TF32 and no features cached by another."""
    cache_directory = cache_directory / f'{device_type}-{precision}'
    with synthetic.set_environment(
        MMRAHP_PRECISION=precision, MMRAHP_CACHE=cache_directory
    ) as patch:
        patch.setattr(torch.cuda, 'is_available', lambda: device_type == 'cuda')
        patch.setattr(torch.backends.cudnn, 'allow_tf32', False)
        yield


def run_training_step(model, batch):
    """The losses and the gradients, each as one vector on the CPU."""
    workloads.disable_dropout(model)
    with CpuRandomMode(), autocast(next(model.parameters()).device):
        losses = workloads.compute_losses(model, batch)
    gradients = workloads.compute_gradients(model, losses).values()
    return dict(
        losses=torch.tensor([loss.item() for loss in losses.values()]),
        gradient=torch.cat([gradient.flatten() for gradient in gradients]).double(),
    )


def run_generator(cfg):
    model, batch = workloads.build_with_batch(cfg)
    results = run_training_step(model, batch)
    with autocast(next(model.parameters()).device):
        relations = workloads.predict_first_image(model, batch, 'predcls').pred_relations
        # Thousands of crops would take minutes on the CPU.
        model.classifier.selects_with_union = False
        detections = workloads.predict_first_image(model, batch, 'sgdet').pred_instances
    # Sorted, because random weights give near ties, which rounding reorders.
    for name, prediction in dict(relation_scores=relations, detection_scores=detections).items():
        results[name] = prediction.scores.float().sort(descending=True).values[:10].cpu()
    return results


def run_hpt():
    model, batch = workloads.build_hpt_with_batch()
    results = run_training_step(model, batch)
    return dict(results, scores=model.eval()(batch['inputs']).softmax(dim=1).detach().cpu())


def measure_errors(actual, expected):
    """The relative L2 error of the losses, the gradient and each vector of scores."""
    return {
        name: ((actual[name] - values).norm() / values.norm()).item()
        for name, values in expected.items()
    }


def assert_gpu_matches_cpu(run_workload, cache_directory):
    with select_backend('cpu', 'float32', cache_directory):
        expected = run_workload()
    errors = {}
    for precision in MAX_ERRORS:
        with select_backend('cuda', precision, cache_directory):
            errors[precision] = measure_errors(run_workload(), expected)
    print(f'\nRelative errors: {errors}')
    for precision, limits in MAX_ERRORS.items():
        for name, error in errors[precision].items():
            assert error < limits['gradient' if name == 'gradient' else 'other'], (precision, name)


@pytest.mark.parametrize('host', HOSTS)
def test_full_size_host_matches_cpu(host, dataset, tmp_path):
    cfg = synthetic.load_full_size_config(host, dataset)
    synthetic.set_image_size(cfg, (320, 256))
    if host == 'vs3':
        cfg.model.detector.test_cfg.score_thr = 0.0
    if host == 'pe_net':
        cfg.model.detector.test_cfg.rcnn.update(score_thr=0.0, max_per_img=20)
    assert_gpu_matches_cpu(lambda: run_generator(cfg), tmp_path)


def test_default_model_matches_cpu(tiny_dataset, tmp_path):
    cfg = workloads.load_default_model_config(tiny_dataset, tmp_path)
    assert_gpu_matches_cpu(lambda: run_generator(cfg), tmp_path)


def test_hpt_matches_cpu(tmp_path):
    assert_gpu_matches_cpu(run_hpt, tmp_path)


def train_under_nccl(cfg, work_directory):
    """Run ``dist_train.sh CONFIG 1 --amp`` within the memory limit; return the last checkpoint."""
    cfg = copy.deepcopy(cfg)  # The limit must not reach this process.
    cfg.custom_imports = dict(imports='tests.test_devices.gpu_budget_hook')
    hook = dict(type='GpuBudgetHook', limit_bytes=workloads.MEMORY_LIMIT_BYTES)
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), hook]
    cfg.work_dir = str(work_directory)
    cfg.dump(work_directory / 'config.py')
    with socket.create_server(('127.0.0.1', 0)) as probe:
        port = probe.getsockname()[1]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')]))
    subprocess.run(
        ['bash', ROOT / 'tools/dist_train.sh', work_directory / 'config.py', '1', '--amp'],
        env=dict(os.environ, PORT=str(port), PYTHON=sys.executable, PYTHONPATH=search_path),
        check=True,
        timeout=600,
    )
    usage = json.loads((work_directory / 'usage.json').read_text())
    assert usage['backend'] == 'nccl'
    checkpoint = work_directory / f'iter_{cfg.train_cfg.max_iters}.pth'
    weights = read_checkpoint(checkpoint)['state_dict'].values()
    assert all(weight.is_cpu and weight.isfinite().all() for weight in weights)
    return checkpoint, usage


@pytest.mark.parametrize('host', HOSTS)
def test_full_size_host_trains_under_nccl_within_40_gb(host, dataset, tmp_path):
    cfg = synthetic.load_full_size_config(host, dataset)
    cfg.train_cfg.max_iters = 8
    # Every image at the largest size, so that a batch is padded to the largest square.
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[:] = [step for step in pipeline if step.type != 'RandomCrop']
    for step in pipeline:
        if isinstance(step.get('short_side'), list):
            step.short_side = max(step.short_side)
    checkpoint, usage = train_under_nccl(cfg, tmp_path)
    print(f'\n{host}: {usage}')

    graph = next(iter(read_graphs(dataset / 'graphs.jsonl')))
    relations = SceneGraphInferencer(checkpoint)(graph.image, boxes=graph.objects, top=3).relations
    assert relations and all(0 < relation.score <= 1 for relation in relations)


def test_sync_bn_trains_under_nccl(tiny_dataset, tmp_path):
    cfg = load_tiny_host_config('pe_net', tiny_dataset, tmp_path, classifier='native')
    cfg.sync_bn = 'torch'
    assert train_under_nccl(cfg, tmp_path)[1]['sync_bn_count'] > 0


def test_default_model_overfits_under_nccl(tiny_dataset, tmp_path):
    cfg = workloads.load_default_model_config(tiny_dataset, tmp_path, 60)
    cfg.model.task = 'predcls'
    checkpoint, _ = train_under_nccl(cfg, tmp_path)
    assert compute_recall(cfg, checkpoint, 'predcls') >= 90


def test_hpt_command_tunes_on_gpu(tmp_path):
    for color in ('red', 'blue'):
        (tmp_path / 'images' / color).mkdir(parents=True)
        for index in range(10):
            Image.new('RGB', (32 + index, 32), color).save(tmp_path / f'images/{color}/{index}.png')
    arguments = ['tune', tmp_path / 'images', '--out', tmp_path / 'tuned.pth', '--epochs', 20]
    assert run_hpt_command([*map(str, arguments), '--work-dir', str(tmp_path / 'work')]) == 0
    classifier = PhotoClassifier(tmp_path / 'tuned.pth')
    assert next(classifier.model.parameters()).is_cuda
    for color in ('red', 'blue'):
        assert classifier(Image.new('RGB', (64, 64), color)).label == color


@pytest.mark.parametrize('host', ['vs3', 'ovsgtr'])
def test_checkpointing_keeps_gradients_with_gpu_dropout(host, tiny_dataset, tmp_path):
    results = []
    for enabled in (False, True):
        cfg = workloads.load_checkpointing_config(host, enabled, tiny_dataset, tmp_path)
        with select_backend('cuda', 'float32', tmp_path):
            model, batch = workloads.build_with_batch(cfg)
            losses = workloads.compute_losses(model, batch)
            results.append((losses, workloads.compute_gradients(model, losses)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize('classifier', ['native', 'rahp'])
@pytest.mark.parametrize('host', HOSTS)
def test_tiny_host_overfits_in_mixed_precision(host, classifier, tiny_dataset, tmp_path):
    cfg = load_tiny_host_config(
        host, tiny_dataset, tmp_path, 80, task='predcls', classifier=classifier
    )
    cfg.train_dataloader.batch_size = 1
    cfg.train_dataloader.dataset.indices = cfg.test_dataloader.dataset.indices = 1
    enable_amp(cfg.optim_wrapper)
    assert compute_recall(cfg, train_model(cfg), 'predcls') >= 90


@pytest.mark.parametrize('host', HOSTS)
def test_tiny_host_trains_and_predicts_from_pixels(host, tiny_dataset, tmp_path):
    cfg = load_tiny_host_config(
        host, tiny_dataset, tmp_path, 40 if host == 'sgtr' else 3, task='sgdet'
    )
    enable_amp(cfg.optim_wrapper)
    assert SceneGraphInferencer(train_model(cfg))(tiny_dataset / '0.png', top=5).relations


def test_inferencer_batch_matches_cpu(dataset, tmp_path):
    graphs = list(read_graphs(dataset / 'graphs.jsonl'))
    images, boxes = [graph.image for graph in graphs], [graph.objects for graph in graphs]

    def predict_scores(device_type, precision):
        with select_backend('cuda', precision, tmp_path):
            inferencer = SceneGraphInferencer('owlvit_vrd', device=device_type)
            assert inferencer.model.classifier.encoder.device.type == device_type
            results = inferencer(images, top=1, boxes=boxes)
        return [graph.relations[0].score for graph in results]

    expected = predict_scores('cpu', 'float32')
    assert predict_scores('cuda', 'float32') == pytest.approx(expected, abs=2e-3)
    assert predict_scores('cuda', 'bfloat16') == pytest.approx(expected, abs=0.01)


def test_repeatable_graph_is_independent_of_batch(dataset):
    graphs = list(read_graphs(dataset / 'graphs.jsonl'))
    images, boxes = [graph.image for graph in graphs], [graph.objects for graph in graphs]
    inferencer = SceneGraphInferencer('owlvit_vrd', repeatable=True)
    batched = [graph.to_dict() for graph in inferencer(images, top=5, boxes=boxes)]
    assert all(graph['relations'] for graph in batched)
    assert batched == [inferencer(i, top=5, boxes=b).to_dict() for i, b in zip(images, boxes)]


@pytest.mark.parametrize(('exact', 'fixed'), [(True, False), (False, False), (True, True)])
def test_scorer_matches_cpu_without_syncs(exact, fixed):
    generator = torch.Generator().manual_seed(0)
    bank, (relation, selector) = (
        build_ragged_bank(generator, 20, 100, 7),
        draw_unit_vectors(generator, 2, 300),
    )
    super_pairs = torch.randint(100, (300,), generator=generator) if fixed else None
    scorer = HierarchicalScorer(exact=exact)
    expected = scorer(relation, selector, bank, super_pairs)

    inputs = (
        relation.cuda(),
        selector.cuda(),
        bank.to('cuda'),
        super_pairs.cuda() if fixed else None,
    )
    torch.cuda.set_sync_debug_mode('error')
    try:
        scores = scorer(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode('default')
    torch.testing.assert_close(scores.cpu(), expected)


def test_dense_search_matches_cpu():
    generator = torch.Generator().manual_seed(0)
    bank = build_ragged_bank(generator, 20, 100, 7)
    bank = replace(bank, regions=bank.regions.half())
    vectors, scorer = draw_unit_vectors(generator, 2, 300).half().float(), HierarchicalScorer()
    actual = scorer(*vectors.cuda(), bank.to('cuda'))
    torch.testing.assert_close(actual.cpu(), scorer(*vectors, bank))


def test_region_features_match_cpu(tmp_path):
    generator = torch.Generator().manual_seed(0)
    images = [torch.randint(256, (3, 300 + i, 451), generator=generator).byte() for i in range(2)]
    boxes = (450 * torch.rand(2, 8, 2, 2, generator=generator)).sort(dim=2).values.flatten(2)
    features = []
    for device_type, precision in [('cpu', 'float32'), ('cuda', 'float32'), ('cuda', 'bfloat16')]:
        with select_backend(device_type, precision, tmp_path):
            features.append(build_encoder(device=device_type).encode_region_batch(images, boxes))
    torch.testing.assert_close(features[1].cpu(), features[0], rtol=0, atol=2e-3)
    torch.testing.assert_close(features[2].cpu(), features[0], rtol=0, atol=1e-2)


@pytest.mark.parametrize('channel_count', [6, 32])
def test_deformable_attention_kernel_equals_grid_sample(channel_count):
    assert_kernel_equals_grid_sample('cuda', channel_count)


@pytest.mark.parametrize('precision', ['float32', 'bfloat16'])
@pytest.mark.parametrize('name', ['pe_net', 'sgtr', 'hpt'])
def test_cuda_graphs_train_as_eager_steps(name, precision, tiny_dataset, tmp_path, monkeypatch):
    def train_steps():
        if name == 'hpt':
            model, batch = workloads.build_hpt_with_batch()
        else:
            cfg = load_tiny_host_config(name, tiny_dataset, tmp_path, classifier='native')
            model, batch = workloads.build_with_batch(cfg)
        optimizer, results = torch.optim.SGD(model.parameters(), 1e-4), []
        for _ in range(4):
            results.append(run_training_step(model, batch))
            optimizer.step()
            inputs = batch['inputs']
            batch['inputs'] = inputs.flip(3) if name == 'hpt' else [x.flip(2) for x in inputs]
        values = [value for module in model.modules() for value in vars(module).values()]
        return results, sum(len(v.graphs) for v in values if isinstance(v, CudaGraphCache))

    with select_backend('cuda', precision, tmp_path):
        monkeypatch.setenv('MMRAHP_CUDA_GRAPHS', '1')
        actual, graph_count = train_steps()
        monkeypatch.setattr(cuda_graphs, 'MAX_GRAPH_COUNT', 0)
        expected, _ = train_steps()
    assert graph_count == 1
    errors = [error for step in map(measure_errors, actual, expected) for error in step.values()]
    assert max(errors) < dict(float32=1e-3, bfloat16=0.05)[precision], errors


def test_cuda_graph_with_two_pending_calls_keeps_both_gradients(monkeypatch):
    monkeypatch.setenv('MMRAHP_CUDA_GRAPHS', '1')
    layer, cache = torch.nn.Linear(3, 1).cuda(), CudaGraphCache()
    inputs = torch.arange(12.0).cuda().view(4, 1, 3)
    outputs = [cache.run(layer, lambda x: [layer(x)], x)[0] for x in inputs]
    sum(outputs).backward()
    assert len(cache.graphs) == 1
    assert layer.weight.grad.tolist() == [[18, 22, 26]]


def test_real_gpu_follows_simulated_rules():
    assert {expression: evaluate_rule(expression) for expression in CUDA_RULES} == CUDA_RULES
