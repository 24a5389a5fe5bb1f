# Twelve epochs of Visual Genome's 58,000 training images at batch 16.
_base_ = 'iterations.py'

train_cfg = dict(max_iters=43_200)
auto_scale_lr = dict(enable=True, base_batch_size=16)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-5, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(relation_=dict(lr_mult=10), classifier=dict(lr_mult=10))),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = [dict(type='MultiStepLR', milestones=[39_600], by_epoch=False)]
custom_hooks = [dict(type='FrequencyBiasHook'), dict(type='TeacherHook')]
