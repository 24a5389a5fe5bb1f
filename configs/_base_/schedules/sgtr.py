_base_ = 'iterations.py'

train_cfg = dict(max_iters=260_000)
auto_scale_lr = dict(enable=True, base_batch_size=24)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=8e-5, weight_decay=1e-4), clip_grad=dict(max_norm=0.1)
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=100),
    dict(type='MultiStepLR', milestones=[50_000, 120_000], by_epoch=False),
]
