optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.0025, momentum=0.9, weight_decay=5e-4))
# The batch size is per process, so the rate is scaled by the process count.
auto_scale_lr = dict(enable=True)
param_scheduler = dict(type='WarmupCosineLR', warmup_lr=1e-5)
# MMEngine validates after the last epoch whatever the interval.
train_cfg = dict(by_epoch=True, max_epochs=10, val_interval=1_000_000)
