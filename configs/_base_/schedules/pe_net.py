_base_ = 'iterations.py'

train_cfg = dict(max_iters=60_000)
auto_scale_lr = dict(enable=True, base_batch_size=8)
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=8e-3, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=dict(bias_decay_mult=0),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=500),
    dict(type='MultiStepLR', milestones=[28_000, 48_000], by_epoch=False),
]
