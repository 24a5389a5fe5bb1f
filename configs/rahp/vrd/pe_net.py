# A small PE-NET + RAHP on a frozen ImageNet ResNet-18, for PredCls on one CPU core.
_base_ = [
    '../../_base_/models/pe_net.py',
    '../../_base_/datasets/vrd.py',
    '../../_base_/schedules/iterations.py',
]

# A short run needs a sharper temperature, and less distillation. All three classifiers train with
# cross-entropy.
_prompt_cfg = dict(
    temperature=0.02, loss=dict(type='CrossEntropyLoss'), distillation=dict(loss_weight=1.0)
)
model = dict(
    backbone_weights='timm/resnet18.a1_in1k',
    # No detector is trained first, so the FPN stays a random projection. At full gain its
    # maps would dominate the word embeddings and the box masks.
    detector=dict(
        backbone=dict(depth=18),
        neck=dict(
            in_channels=[64, 128, 256, 512],
            out_channels=32,
            init_cfg=dict(type='Xavier', layer='Conv2d', gain=0.22),
        ),
        rpn_head=dict(in_channels=32, feat_channels=32),
        roi_head=dict(
            bbox_roi_extractor=dict(out_channels=32),
            bbox_head=dict(in_channels=32, fc_out_channels=256),
        ),
    ),
    relation_head=dict(width=256, dropout=0.05),
    sampler=dict(unrelated_ratio=2),
    relation_nms_iou=None,
    cache_crops=True,
    classifiers=dict(
        fixed_prompt=_prompt_cfg,
        # select_with='relation' avoids encoding 17,000 crops.
        rahp=dict(
            _prompt_cfg,
            bank=dict(super_entities='coarse', fill_names=False),
            select_with='relation',
        ),
    ),
)
del _prompt_cfg

# One size and no flip, so that CLIP encodes each image once.
train_pipeline = test_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='Resize', short_side=160, max_side=256),
    dict(type='PackSceneGraph'),
]
train_dataloader = dict(batch_size=4, num_workers='auto', dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(num_workers='auto', dataset=dict(pipeline=test_pipeline))

train_cfg = dict(max_iters=900)
# The learning rate is for one process.
auto_scale_lr = dict(enable=True)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05, fused=True), clip_grad=dict(max_norm=5)
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
