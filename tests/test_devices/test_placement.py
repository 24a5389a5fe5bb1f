"""No model leaves a tensor on the wrong device, or makes too many calls to it; with no GPU."""

from functools import partial

import open_clip
import pytest
import torch

from mmrahp import SceneGraphInferencer
from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.clip import CLIP
from mmrahp.models.detectors.mmdetection.name_prompt import NamePrompt
from mmrahp.models.vocabulary import TASKS
from mmrahp.structures.jsonl import read_graphs
from tests.test_devices import workloads
from tests.test_devices.simulated_cuda import (
    CUDA_RULES,
    DeviceMismatchError,
    evaluate_rule,
    simulate_cuda,
)
from tests.test_devices.synthetic import set_environment, write_clip, write_owlvit
from tests.test_hosts.tiny import HOSTS, diversify_queries, load_tiny_host_config

CLIP_ARCHITECTURES = ('ViT-B-32-quickgelu', 'ViT-B-16-quickgelu')
TINY_CLIP = dict(
    embed_dim=512,
    quick_gelu=True,
    vision_cfg=dict(image_size=224, layers=2, width=64, patch_size=112),
    text_cfg=dict(context_length=77, vocab_size=49408, width=64, heads=1, layers=2),
)


@pytest.fixture(scope='module', autouse=True)
def use_tiny_encoders(tmp_path_factory):
    directory = tmp_path_factory.mktemp('models')
    with set_environment(MMRAHP_MODELS=directory) as patch:
        patch.setattr(CLIP, '_model_cfg', TINY_CLIP)
        for architecture in CLIP_ARCHITECTURES:
            patch.setitem(open_clip.factory._MODEL_CONFIGS, architecture, TINY_CLIP)
            write_clip(directory, architecture)
        write_owlvit(directory, num_hidden_layers=1, intermediate_size=64)
        yield


@pytest.fixture(autouse=True)
def simulated_gpu(tmp_path, monkeypatch):
    # With an empty cache, the text encoders run too.
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path / 'cache'))
    with simulate_cuda() as mode:
        yield mode


def build_tiny_host(host, classifier, data_directory, work_directory):
    cfg = load_tiny_host_config(
        host, data_directory, work_directory, task='sgdet', classifier=classifier
    )
    cfg.model.cache_crops = host == 'vs3'
    if host in ('vs3', 'ovsgtr'):
        # Checkpointing would read the RNG state of a real GPU.
        cfg.model.detector.checkpoint_activations = False
    model, batch = workloads.build_with_batch(cfg)
    return diversify_queries(model), batch


def assert_every_task_stays_on_gpu(model, batch):
    for model.task in TASKS:
        assert all(loss.is_cuda for loss in workloads.compute_losses(model, batch).values())
        prediction = workloads.predict_first_image(model, batch, model.task)
        assert len(prediction.pred_relations)
        assert prediction.pred_instances.bboxes.is_cuda and prediction.pred_relations.scores.is_cuda


def test_simulated_gpu_follows_cuda_rules():
    assert {expression: evaluate_rule(expression) for expression in CUDA_RULES} == CUDA_RULES


@pytest.mark.parametrize('classifier', ['native', 'rahp'])
@pytest.mark.parametrize('host', HOSTS)
def test_host_keeps_tensors_on_gpu(host, classifier, tiny_dataset, tmp_path):
    assert_every_task_stays_on_gpu(*build_tiny_host(host, classifier, tiny_dataset, tmp_path))


def test_default_model_keeps_tensors_on_gpu(tiny_dataset, tmp_path):
    cfg = workloads.load_default_model_config(tiny_dataset, tmp_path)
    assert_every_task_stays_on_gpu(*workloads.build_with_batch(cfg))


def test_inferencer_copies_results_to_cpu(tiny_dataset):
    inferencer = SceneGraphInferencer('owlvit_vrd')
    assert inferencer.device.type == 'cuda'
    boxes = next(iter(read_graphs(tiny_dataset / 'graphs.jsonl'))).objects
    graph = inferencer(tiny_dataset / '0.png', boxes=boxes, predicates='riding, near', top=1)
    assert graph.relations[0].predicate in ('riding', 'near')


@pytest.mark.parametrize('method', ['hpt', 'coop', 'cocoop'])
def test_prompt_tuning_keeps_tensors_on_gpu(method):
    model, batch = workloads.build_hpt_with_batch(method)
    assert all(loss.is_cuda for loss in workloads.compute_losses(model, batch).values())
    assert model.eval()(batch['inputs']).is_cuda


def test_injected_cpu_prompt_is_detected(tiny_dataset, tmp_path, monkeypatch):
    model, batch = build_tiny_host('vs3', 'native', tiny_dataset, tmp_path)
    monkeypatch.setattr(
        NamePrompt,
        '__init__',
        lambda prompt, text, tokens: vars(prompt).update(text=text, tokens=tokens.cpu()),
    )
    with pytest.raises(DeviceMismatchError, match='GPU indices into a CPU tensor'):
        workloads.compute_losses(model, batch)


def test_injected_unregistered_buffer_is_detected(tiny_dataset, tmp_path):
    model, batch = build_tiny_host('ovsgtr', 'native', tiny_dataset, tmp_path)
    layer = model.relation_head.mlp[0]
    # A plain attribute in place of a parameter is what `Module.to` leaves behind.
    del layer.bias
    layer.bias = torch.zeros(layer.out_features)
    with pytest.raises(DeviceMismatchError, match=r'linear: .* CPU tensors of shapes \[\(256,\)\]'):
        workloads.compute_losses(model.to('cuda'), batch)


def count_gpu_calls(simulated_gpu, function):
    """The launches and syncs of a second call; the first one loads weights and prompts."""
    function()
    simulated_gpu.launch_count = simulated_gpu.sync_count = 0
    function()
    return simulated_gpu.launch_count, simulated_gpu.sync_count


@pytest.mark.parametrize(
    ('expression', 'expected'),
    [
        ('gpu[1:].view(-1, 1).T', (0, 0)),
        ('(gpu + 1).mul_(2)', (2, 0)),
        ('gpu.sum().item()', (1, 1)),
        ('gpu[gpu > 0].cpu() + 1', (2, 2)),
        ('gpu.new_tensor([1, 2])', (1, 1)),
    ],
)
def test_simulated_gpu_counts_launches_and_syncs(expression, expected, simulated_gpu):
    run_expression = partial(eval, expression, dict(gpu=torch.ones(3, device='cuda')))
    assert count_gpu_calls(simulated_gpu, run_expression) == expected


@pytest.mark.parametrize('box_count', [2, 100])
def test_region_features_bound_launches_for_any_box_count(box_count, simulated_gpu):
    image = torch.zeros(3, 300, 300, dtype=torch.uint8, device='cuda')
    boxes = torch.arange(box_count, device='cuda')[:, None] + torch.tensor([0, 0, 50, 50]).cuda()
    encode = partial(build_encoder(device='cuda').encode_regions, image, boxes)
    launch_count, sync_count = count_gpu_calls(simulated_gpu, encode)
    assert launch_count <= 90 and sync_count == 1


@pytest.mark.parametrize(
    ('name', 'mode', 'max_launches', 'max_syncs'),
    [
        ('pe_net', 'loss', 1150, 55),
        ('pe_net', 'predict', 720, 40),
        ('sgtr', 'loss', 1850, 41),
        ('ovsgtr', 'loss', 1780, 40),
        ('hpt', 'loss', 155, 0),
    ],
)
def test_forward_pass_bounds_launches_and_syncs(
    name, mode, max_launches, max_syncs, simulated_gpu, tiny_dataset, tmp_path
):
    if name == 'hpt':
        model, batch = workloads.build_hpt_with_batch()
    else:
        model, batch = build_tiny_host(name, 'rahp', tiny_dataset, tmp_path)
        model.classifier.selects_with_union = True
    step = partial(workloads.compute_losses, model, batch)
    if mode == 'predict':
        step = partial(workloads.predict_first_image, model.eval(), batch, 'sgdet')
    launch_count, sync_count = count_gpu_calls(simulated_gpu, step)
    assert launch_count <= max_launches and sync_count <= max_syncs
