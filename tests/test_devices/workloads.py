"""Each model's training and test steps on the default device, for comparisons between devices."""

import copy

import torch
from mmengine.config import Config
from mmrahp_hpt.language.knowledge import ClassSet
from mmrahp_hpt.settings import configs_dir, load_method_config
from torch import nn

from mmrahp.encoders.precision import get_default_device
from mmrahp.registry import MODELS
from tests.test_hosts.tiny import (
    CONFIGS,
    build_model,
    configure_annotations,
    load_tiny_host_config,
    load_training_batch,
)

# What a training step may take on one GPU. The paper's A40s have 48 GB.
MEMORY_LIMIT_BYTES = 40e9


def load_default_model_config(data_directory, work_directory, iteration_count=2):
    cfg = Config.fromfile(CONFIGS / 'owlvit_vrd.py')
    return configure_annotations(cfg, data_directory, work_directory, iteration_count, 2e-3)


def load_checkpointing_config(host, enabled, data_directory, work_directory):
    """A tiny host with two checkpointed stages and dropout, whose masks must be drawn again."""
    cfg = load_tiny_host_config(host, data_directory, work_directory, classifier='native')
    detector = cfg.model.detector
    detector.checkpoint_activations = enabled
    if host == 'vs3':
        detector.bbox_head.num_dyhead_blocks = 2
        cfg.model.frozen = ['backbone', 'neck', 'language_model']
    else:
        detector.encoder.num_layers = 2
        detector.encoder.fusion_layer_cfg.update(dropout=0.1, init_values=1.0)
    return cfg


def load_batch(cfg, batch_size=2):
    """The keyword arguments of a scene-graph model's ``forward``, on the default device."""
    inputs, samples = load_training_batch(cfg, batch_size)
    return dict(
        inputs=[image.to(get_default_device()) for image in inputs],
        data_samples=[sample.to(get_default_device()) for sample in samples],
    )


def build_with_batch(cfg, batch_size=2):
    return build_model(cfg).to(get_default_device()), load_batch(cfg, batch_size)


def build_hpt_with_batch(method='hpt'):
    """A prompt-tuning model of ``projects/hpt``, and the keyword arguments of its ``forward``."""
    cfg, device = (
        load_method_config(str(configs_dir() / f'base_to_new/{method}.py'), ''),
        get_default_device(),
    )
    torch.manual_seed(0)
    model = MODELS.build(cfg.model).to(device)
    model.set_classes(ClassSet(['rose', 'sweet pea', 'tulip']))
    images = torch.randint(256, (2, 3, 224, 224), generator=torch.Generator().manual_seed(0))
    return model, dict(inputs=images.byte().to(device), labels=torch.tensor([2, 0]).to(device))


def compute_losses(model, batch):
    torch.manual_seed(0)
    return model.train()(**batch, mode='loss')


def compute_gradients(model, losses):
    """The gradient of the total loss for each parameter that it reaches, on the CPU."""
    model.zero_grad()
    model.parse_losses(losses)[0].backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}


@torch.no_grad()
def predict_first_image(model, batch, task):
    """The sample of the batch's first image, with its prediction for ``task``."""
    trained_task, model.task = model.task, task
    try:
        return model.eval()(
            batch['inputs'][:1], copy.deepcopy(batch['data_samples'][:1]), 'predict'
        )[0]
    finally:
        model.task = trained_task


def disable_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, 'dropout', None), float):  # The attention layers.
            module.dropout = 0.0
