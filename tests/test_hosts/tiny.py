"""Tiny versions of the hosts' configs, and a generated dataset that they overfit in a minute."""

import contextlib
import copy
import json
import string
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from PIL import Image, ImageColor
from transformers import BertConfig, BertModel

from mmrahp.engine.checkpoint import read_checkpoint
from mmrahp.engine.runner import Runner, get_dataset_vocabulary
from mmrahp.registry import DATASETS, MODELS
from mmrahp.utils.files import write_json

CONFIGS = Path(__file__).parents[2] / 'configs' / 'rahp'
HOSTS = ('pe_net', 'sgtr', 'vs3', 'ovsgtr')
SUPER_ENTITIES = dict(_delete_=True, person=['person'], thing=[])
RESNET = dict(
    depth=18,
    stem_channels=8,
    base_channels=8,
    frozen_stages=-1,
    norm_cfg=dict(type='GN', num_groups=2),
)
SWIN = dict(embed_dims=16, depths=[1] * 4, num_heads=[1] * 4, window_size=4, drop_path_rate=0.0)
TINY_BERT = dict(hidden_size=32, intermediate_size=32, num_attention_heads=1, num_hidden_layers=1)
IMAGE_COUNT = 8
IMAGE_SIZE = (160, 120)
#: Class name -> (color, whether it is an ellipse or a rectangle, the stripes' normal vector).
OBJECT_STYLES = dict(
    person=('red', True, (1, 0)),
    bag=('lime', False, (0, 1)),
    car=('blue', True, (1, 1)),
    dog=('yellow', False, (1, -1)),
    hat=('magenta', True, (0, 1)),
    table=('cyan', False, (1, 0)),
)
PREDICATES = ('holding', 'on', 'behind', 'near', 'above')


def draw_object(pixels, class_name, box):
    """Draw the class's colored, striped shape in ``box`` (x1, y1, x2, y2) of uint8 [H, W, 3]."""
    color, is_ellipse, (x_weight, y_weight) = OBJECT_STYLES[class_name]
    x1, y1, x2, y2 = box
    y, x = np.mgrid[y1:y2, x1:x2]
    radius = np.hypot(*np.meshgrid(np.linspace(-1, 1, x2 - x1), np.linspace(-1, 1, y2 - y1)))
    mask = radius <= (1 if is_ellipse else np.inf)
    brightness = np.where((x_weight * x + y_weight * y) // 4 % 2, 1.0, 0.6)
    pixels[y1:y2, x1:x2][mask] = brightness[mask, None] * ImageColor.getrgb(color)


def generate_image(generator):
    """Return an image of 3 or 4 objects, each in its own quadrant, and its scene graph.

    Objects are related if they are adjacent in ``OBJECT_STYLES``' order among those present.
    The predicate is a function of the subject's class, so a model can generalize it.
    """
    pixels = generator.integers(96, 128, (*IMAGE_SIZE[::-1], 3), dtype=np.uint8)
    object_count = generator.integers(3, 5)
    class_ids = np.sort(generator.choice(len(OBJECT_STYLES), object_count, replace=False))
    class_names = [list(OBJECT_STYLES)[class_id] for class_id in class_ids]
    objects = []
    for class_name, quadrant in zip(class_names, generator.permutation(4)):
        # Boxes cover the image's center, so every pair overlaps, as OvSGTR's training requires,
        # while their IoU stays far below the 0.5 at which they would match one another.
        outer, inner = generator.uniform(0.02, 0.2, 2), generator.uniform(0.52, 0.58, 2)
        is_mirrored = np.array(divmod(quadrant, 2), dtype=bool)
        corners = np.where(is_mirrored, [1 - inner, 1 - outer], [outer, inner])
        box = (corners * IMAGE_SIZE).astype(int).ravel().tolist()
        draw_object(pixels, class_name, box)
        objects.append(dict(label=class_name, box=box))
    relations = [
        dict(subject=index, object=index + 1, predicate=PREDICATES[class_id % len(PREDICATES)])
        for index, class_id in enumerate(class_ids[:-1])
    ]
    return Image.fromarray(pixels), dict(objects=objects, relations=relations)


def write_image_dataset(directory):
    """Write ``IMAGE_COUNT`` generated images, their annotations and a tiny BERT."""
    generator, graphs = np.random.default_rng(0), []
    for index in range(IMAGE_COUNT):
        image, graph = generate_image(generator)
        image.save(directory / f'{index}.png')
        graphs.append(dict(image=f'{index}.png', **graph))
    write_annotations(directory, graphs, list(OBJECT_STYLES), PREDICATES)
    write_bert(directory / 'bert', [*OBJECT_STYLES, *PREDICATES], **TINY_BERT)
    return directory


def write_annotations(directory, graphs, objects, predicates):
    for name, lines in {
        'graphs.jsonl': map(json.dumps, graphs),
        'objects.txt': objects,
        'predicates.txt': predicates,
    }.items():
        (directory / name).write_text('\n'.join(lines) + '\n')


def write_vrd_dataset(data_directory):
    """Write ``vrd/`` with VRD's class names, and one triplet without an image in each subset."""
    vocabulary = read_checkpoint('owlvit_vrd')['vocabulary']
    for field in ('objects', 'predicates'):
        write_json(data_directory / f'vrd/{field}.json', vocabulary[field])
    subject, target = (dict(category=index, bbox=[0, 9 + index, 0, 9]) for index in range(2))
    annotations = {'0.png': [dict(subject=subject, predicate=0, object=target)]}
    for subset in ('train', 'fit', 'val'):
        write_json(data_directory / f'vrd/annotations_{subset}.json', annotations)
        sizes = {'0.png': dict(width=16, height=16)}
        write_json(data_directory / f'vrd/{subset}_image_metadata.json', sizes)
    return data_directory


def write_bert(directory, class_names, **sizes):
    """Write a random BERT with a token for each word and letter; by default, BERT-base."""
    letters = [prefix + letter for prefix in ('', '##') for letter in string.ascii_lowercase]
    words = sorted({*' '.join(class_names).split(), *letters})
    tokens = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', '.', '?', *words]
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    (directory / 'vocab.txt').write_text('\n'.join(tokens) + '\n')


def get_faster_rcnn_cfg(_data_directory):
    proposals = dict(nms_pre=100, max_per_img=50)
    return dict(
        backbone=RESNET,
        neck=dict(in_channels=[8, 16, 32, 64], out_channels=16),
        rpn_head=dict(in_channels=16, feat_channels=32, anchor_generator=dict(scales=[3])),
        roi_head=dict(
            bbox_roi_extractor=dict(out_channels=16, finest_scale=14),
            bbox_head=dict(in_channels=16, fc_out_channels=128),
        ),
        train_cfg=dict(
            rpn=dict(assigner=dict(pos_iou_thr=0.55), sampler=dict(num=64)),
            rpn_proposal=proposals,
            rcnn=dict(sampler=dict(num=32, pos_fraction=0.5)),
        ),
        test_cfg=dict(rpn=proposals, rcnn=dict(max_per_img=12)),
    )


def get_detr_cfg(_data_directory):
    attention = dict(embed_dims=64, num_heads=4, dropout=0.0)
    ffn = dict(embed_dims=64, feedforward_channels=128, ffn_drop=0.0)
    return dict(
        num_queries=12,
        backbone=RESNET,
        neck=dict(in_channels=[64], out_channels=64),
        encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn)),
        decoder=dict(
            num_layers=2,
            layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn),
        ),
        positional_encoding=dict(num_feats=32),
        bbox_head=dict(embed_dims=64, loss_bbox=dict(loss_weight=5.0)),
    )


def get_glip_cfg(data_directory):
    return dict(
        backbone=SWIN,
        neck=dict(in_channels=[32, 64, 128], out_channels=32),
        language_model=dict(name=str(data_directory / 'bert')),
        bbox_head=dict(
            lang_model_name=str(data_directory / 'bert'),
            in_channels=32,
            feat_channels=32,
            num_dyhead_blocks=1,
            anchor_generator=dict(octave_base_scale=2),
        ),
        test_cfg=dict(max_per_img=10),
    )


def get_grounding_dino_cfg(data_directory):
    attention = dict(embed_dims=64, num_heads=2)
    layer = dict(self_attn_cfg=attention, ffn_cfg=dict(embed_dims=64, feedforward_channels=128))
    return dict(
        num_queries=16,
        backbone=SWIN,
        neck=dict(in_channels=[32, 64, 128], out_channels=64, norm_cfg=dict(num_groups=4)),
        language_model=dict(name=str(data_directory / 'bert')),
        encoder=dict(
            num_layers=1,
            layer_cfg=layer,
            text_layer_cfg=layer,
            fusion_layer_cfg=dict(v_dim=64, l_dim=64, embed_dim=32, num_heads=1, dropout=0.0),
        ),
        decoder=dict(
            num_layers=2,
            layer_cfg=dict(layer, cross_attn_cfg=attention, cross_attn_text_cfg=attention),
        ),
        positional_encoding=dict(num_feats=32),
        # Unscaled dot products of random features would saturate the sigmoid.
        bbox_head=dict(embed_dims=64, contrastive_cfg=dict(log_scale='auto', bias=True)),
        dn_cfg=dict(group_cfg=dict(num_dn_queries=8)),
        test_cfg=dict(max_per_img=10),
    )


DETECTORS = dict(
    pe_net=get_faster_rcnn_cfg, sgtr=get_detr_cfg, vs3=get_glip_cfg, ovsgtr=get_grounding_dino_cfg
)
HEADS = dict(
    pe_net=dict(relation_head=dict(width=64, dropout=0.0)),
    sgtr=dict(
        frozen=[],
        relation_head=dict(
            heads=4, hidden=128, dropout=0.0, num_queries=16, encoder_layers=1, rounds=2
        ),
        # Predicted boxes change at every step, so select_with='union' would miss the crop cache.
        classifiers=dict(rahp=dict(select_with='relation')),
    ),
    vs3=dict(
        frozen=['language_model'],
        relation_head=dict(width=192),
        require_overlap=False,
        # An untrained GLIP scores every anchor below the default threshold.
        detector=dict(test_cfg=dict(score_thr=0.0)),
    ),
    ovsgtr=dict(frozen=['language_model'], relation_head=dict(hidden=256)),
)


def configure_annotations(cfg, data_directory, work_dir, iterations, learning_rate):
    pipeline = [
        dict(type='LoadPhoto'),
        dict(type='Resize', size=(96, 96)),
        dict(type='PackSceneGraph'),
    ]
    dataset = dict(
        type='JsonLinesDataset',
        data_root=str(data_directory),
        ann_file='graphs.jsonl',
        pipeline=pipeline,
    )
    cfg.train_dataloader.update(batch_size=4, num_workers=0)
    cfg.train_dataloader.dataset = dataset
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if cfg.test_dataloader:
        cfg.test_dataloader.num_workers = 0
        cfg.test_dataloader.dataset = dict(dataset, test_mode=True)
    cfg.train_cfg.max_iters = iterations
    cfg.optim_wrapper = dict(
        optimizer=dict(type='AdamW', lr=learning_rate, fused=True), clip_grad=dict(max_norm=1)
    )
    cfg.param_scheduler = [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=10),
        dict(type='CosineAnnealingLR', by_epoch=False),
    ]
    cfg.custom_hooks = [hook for hook in cfg.get('custom_hooks', []) if hook['type'] != 'EMAHook']
    cfg.auto_scale_lr = cfg.load_from = None
    if 'backbone_weights' in cfg.model:
        cfg.model.backbone_weights = None
    cfg.work_dir = str(work_dir)
    return cfg


def load_tiny_host_config(host, data_directory, work_dir, iterations=2, **model):
    cfg = Config.fromfile(CONFIGS / f'{host}_vg.py')
    # At the paper's temperature=0.07, similar prompts take many more steps to separate.
    prompt_cfg = dict(projection=(256, 256, 512), temperature=0.02)
    classifiers = dict(
        fixed_prompt=prompt_cfg, rahp=dict(prompt_cfg, bank=dict(super_entities=SUPER_ENTITIES))
    )
    common = dict(
        detector=DETECTORS[host](data_directory), classifiers=classifiers, cache_crops=True
    )
    for model_cfg in (common, HEADS[host], model):
        cfg.merge_from_dict({'model': copy.deepcopy(model_cfg)})
    return configure_annotations(cfg, data_directory, work_dir, iterations, 2e-3)


def load_tiny_detector_config(host, data_directory, work_dir, iterations=2):
    name = dict(pe_net='faster_rcnn_vg.py', sgtr='detr_vg.py')[host]
    cfg = Config.fromfile(CONFIGS / 'detectors' / name)
    cfg.merge_from_dict({'model.detector': DETECTORS[host](data_directory)})
    return configure_annotations(cfg, data_directory, work_dir, iterations, 3e-3)


def train_model(cfg):
    """Train a config, and return its last checkpoint."""
    Runner.for_training(cfg).train()
    return Path(cfg.work_dir, 'last_checkpoint').read_text()


def compute_recall(cfg, checkpoint, task):
    runner = Runner.for_testing(cfg, checkpoint)
    runner.model.task = task
    return runner.test()['R@50']


def build_model(cfg):
    """Return the config's model, initialized, without a Runner."""
    torch.manual_seed(0)
    vocabulary = get_dataset_vocabulary(cfg.train_dataloader.dataset)
    model = MODELS.build(dict(cfg.model, vocabulary=vocabulary))
    with contextlib.redirect_stdout(None):  # Outside a Runner, it logs every weight.
        model.init_weights()
    return model


def diversify_queries(model):
    """Make an untrained DETR's queries predict different boxes. Otherwise SGTR+ finds no pair."""
    if type(model.detector).__name__ == 'DETRAdapter':
        model.detector.query_embedding.weight.data *= 30
    return model


def load_training_batch(cfg, batch_size=2):
    """Return the first ``batch_size`` training images, and their samples."""
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    items = [dataset[index] for index in range(batch_size)]
    return [item['inputs'] for item in items], [item['data_samples'] for item in items]
