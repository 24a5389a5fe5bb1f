# Six epochs of Visual Genome's 58,000 training images at batch 32. VS3 trains with --amp.
_base_ = 'iterations.py'

train_cfg = dict(max_iters=10_800)
auto_scale_lr = dict(enable=True, base_batch_size=32)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=5e-6, weight_decay=1e-4),
    # RAHP's projection stays at the base rate, as in its reference implementation.
    paramwise_cfg=dict(
        bias_lr_mult=2,
        bias_decay_mult=0,
        custom_keys={
            'relation_head': dict(lr_mult=10),
            'classifier.linear': dict(lr_mult=10),
            'classifier.table': dict(lr_mult=10),
        },
    ),
    clip_grad=dict(max_norm=1),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=2000),
    dict(type='MultiStepLR', milestones=[6480, 8640], by_epoch=False),
]
custom_hooks = [dict(type='FrequencyBiasHook'), dict(type='EMAHook', momentum=0.001)]
