# A small SGTR+ head with RAHP on COCO's DETR, for SGDet on one CPU core.
_base_ = [
    '../../_base_/models/sgtr.py',
    '../../_base_/datasets/vrd.py',
    '../../_base_/schedules/iterations.py',
]

load_from = 'hf://facebook/detr-resnet-50'
model = dict(
    backbone_weights='timm/resnet50.a1_in1k',
    detector=dict(backbone=dict(depth=50)),
    relation_head=dict(num_queries=50, encoder_layers=1, rounds=2, hidden=512),
    # After so few steps the queries are similar, so test_candidates=3 would give few triplets.
    test_candidates=25,
    cache_crops=True,
    # The indicators' boxes change at every step, so their crops could not be cached.
    classifiers=dict(
        rahp=dict(
            bank=dict(super_entities='coarse', fill_names=False),
            select_with='relation',
            temperature=0.02,
        )
    ),
)

_base_.train_dataloader.dataset.pipeline[1].update(short_side=320, max_side=480)
_base_.val_dataloader.dataset.pipeline[1].update(short_side=320, max_side=480)
_base_.test_dataloader.dataset.pipeline[1].update(short_side=320, max_side=480)
train_dataloader = val_dataloader = test_dataloader = dict(num_workers='auto')

train_cfg = dict(max_iters=450)
default_hooks = dict(checkpoint=dict(interval=150))
# The learning rate is for one process.
auto_scale_lr = dict(enable=True)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=5e-4, weight_decay=1e-4, fused=True),
    # The rows of classes that COCO lacks start from the mean, so they need a higher rate.
    paramwise_cfg=dict(
        custom_keys=dict(
            fc_cls=dict(lr_mult=6), reg_ffn=dict(lr_mult=0.1), fc_reg=dict(lr_mult=0.1)
        )
    ),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
