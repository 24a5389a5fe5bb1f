# SGTR+'s detector: 150 epochs at batch 16 on four processes.
_base_ = [
    '../../_base_/models/detr.py',
    '../../_base_/datasets/vg.py',
    '../../_base_/default_runtime.py',
]

model = dict(type='DetectorOnly', kind='detr')

train_dataloader = dict(batch_size=4, dataset=dict(require_relations=False))
_base_.train_dataloader.dataset.pipeline[1].short_side = [480, 512, 544, 576, 600]

train_cfg = dict(type='IterBasedTrainLoop', max_iters=540_000, val_interval=20_000)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
val_evaluator = test_evaluator = dict(type='DetectionMetric')
auto_scale_lr = dict(enable=True, base_batch_size=16)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = [dict(type='MultiStepLR', milestones=[360_000], by_epoch=False)]
