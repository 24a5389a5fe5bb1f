# PE-NET's detector on ResNet-101, with the recipe of Tang et al. at batch 8 on four processes.
_base_ = [
    '../../_base_/models/faster_rcnn.py',
    '../../_base_/datasets/vg.py',
    '../../_base_/default_runtime.py',
]

model = dict(
    type='DetectorOnly',
    kind='faster_rcnn',
    detector=dict(
        rpn_head=dict(loss_bbox=dict(type='SmoothL1Loss', beta=1 / 9)),
        roi_head=dict(bbox_head=dict(loss_bbox=dict(type='SmoothL1Loss', beta=1.0))),
        train_cfg=dict(
            rpn=dict(allowed_border=0),
            rpn_proposal=dict(nms_pre=12_000, max_per_img=2000),
            rcnn=dict(assigner=dict(neg_iou_thr=0.3), sampler=dict(num=256, pos_fraction=0.5)),
        ),
        test_cfg=dict(rpn=dict(max_per_img=2000), rcnn=dict(max_per_img=256)),
    ),
)
train_dataloader = test_dataloader = dict(dataset=dict(require_relations=False))

train_cfg = dict(type='IterBasedTrainLoop', max_iters=50_000, val_interval=5000)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
val_evaluator = test_evaluator = dict(type='DetectionMetric')
auto_scale_lr = dict(enable=True, base_batch_size=8)
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=8e-3, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=dict(bias_lr_mult=2, bias_decay_mult=0),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=500),
    dict(type='MultiStepLR', milestones=[30_000, 45_000], by_epoch=False),
]
