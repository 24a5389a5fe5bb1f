"""Random weights and generated data, so that a model runs with no download and no dataset."""

import contextlib
import sys

import numpy as np
import open_clip
import pytest
import torch
from mmengine.config import Config
from PIL import Image
from safetensors.torch import save_file
from transformers import OwlViTConfig, OwlViTForObjectDetection

from mmrahp.structures.splits import PREDICATE_SPLITS
from tests.test_hosts.tiny import (
    CONFIGS,
    SUPER_ENTITIES,
    TINY_BERT,
    write_annotations,
    write_bert,
)

# As many classes as VG150, so the detectors' prompts have its length of about 300 tokens.
OBJECTS = [f'object{index}' for index in range(150)]
# Real names, for which the builtin bank has region descriptions.
PREDICATES = sorted({name for split in PREDICATE_SPLITS.values() for name in split})[:50]


def write_dataset(
    directory, image_sizes, box_count=4, objects=OBJECTS, predicates=PREDICATES, **bert_sizes
):
    """Write images of colored rectangles, their graphs and a BERT, as ``write_image_dataset`` does.

    Args:
        image_sizes: Each image's (width, height).
        box_count: Boxes for each image. Box i is the subject of a relation with box i + 1.
    """
    generator, graphs = np.random.default_rng(0), []
    for index, size in enumerate(image_sizes):
        pixels = generator.integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        sides = generator.uniform(0.25, 0.6, (box_count, 2))
        corners = generator.uniform(0, 1 - sides)
        boxes = (np.hstack([corners, corners + sides]) * np.tile(size, 2)).astype(int).tolist()
        for x1, y1, x2, y2 in boxes:
            pixels[y1:y2, x1:x2] = pixels[y1:y2, x1:x2] // 2 + generator.integers(128, size=3)
        Image.fromarray(pixels).save(directory / f'{index}.png', compress_level=0)
        labels = generator.choice(objects, box_count, replace=False)
        relations = [
            dict(subject=subject, object=subject + 1, predicate=predicate)
            for subject, predicate in enumerate(generator.choice(predicates, box_count - 1))
        ]
        instances = [dict(label=label, box=box) for label, box in zip(labels, boxes)]
        graphs.append(dict(image=f'{index}.png', objects=instances, relations=relations))
    write_annotations(directory, graphs, objects, predicates)
    write_bert(directory / 'bert', [*objects, *predicates], **bert_sizes)
    return directory


def write_tiny_dataset(directory):
    """Two images and a few classes, for the configs of ``load_tiny_host_config``."""
    return write_dataset(directory, [(96, 96)] * 2, 4, OBJECTS[:6], PREDICATES[:4], **TINY_BERT)


def write_clip(models_directory, architecture):
    """Write a random CLIP where ``$MMRAHP_MODELS`` would hold OpenAI's."""
    directory = models_directory / open_clip.get_pretrained_cfg(architecture, 'openai')['hf_hub']
    directory.mkdir(parents=True)
    torch.manual_seed(0)
    weights = open_clip.create_model(architecture).state_dict()
    save_file(weights, directory / 'open_clip_model.safetensors')


def write_owlvit(models_directory, **tower_sizes):
    """Write a random OWL-ViT B/32. ``tower_sizes`` override the config of both towers."""
    torch.manual_seed(0)
    config = OwlViTConfig(text_config=tower_sizes, vision_config=tower_sizes)
    model = OwlViTForObjectDetection(config)
    # At transformers' initial scale, every box is saturated at 0 or 1.
    for layer in [*model.box_head.modules(), *model.class_head.modules()]:
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    model.save_pretrained(models_directory / 'google/owlvit-base-patch32')


def clear_model_caches():
    """Forget this process's shared encoders, which belong to one device and one set of weights."""
    for name, module in list(sys.modules.items()):
        if name.startswith('mmrahp'):
            for value in list(vars(module).values()):
                if not isinstance(value, type) and hasattr(type(value), 'cache_clear'):
                    value.cache_clear()


@contextlib.contextmanager
def set_environment(**variables):
    """Set environment variables, and reload the encoders inside and after the block."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        clear_model_caches()
        try:
            yield patch
        finally:
            clear_model_caches()


def load_full_size_config(host, data_directory, **model):
    """A host's VG config, with random weights, a small bank and ``write_dataset``'s files."""
    cfg = Config.fromfile(CONFIGS / f'{host}_vg.py')
    cfg.merge_from_dict({f'model.{key}': value for key, value in model.items()})
    cfg.merge_from_dict({'model.classifiers.rahp.bank.super_entities': dict(SUPER_ENTITIES)})
    cfg.model.backbone_weights = cfg.load_from = None
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset = dict(
            type='JsonLinesDataset',
            data_root=str(data_directory),
            ann_file='graphs.jsonl',
            pipeline=loader.dataset.pipeline,
            test_mode=loader is cfg.test_dataloader,
        )
    detector, bert = cfg.model.detector, str(data_directory / 'bert')
    if 'language_model' in detector:
        detector.language_model.name = bert
    if 'lang_model_name' in detector.get('bbox_head', {}):
        detector.bbox_head.lang_model_name = bert
    return cfg


def set_image_size(cfg, size):
    """Train on images of one (width, height), without augmentation."""
    cfg.train_dataloader.dataset.pipeline = [
        dict(type='LoadPhoto'),
        dict(type='Resize', size=size),
        dict(type='PackSceneGraph'),
    ]
