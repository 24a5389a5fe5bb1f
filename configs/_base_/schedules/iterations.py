# What the schedules share. Batch sizes are for each of four processes.
_base_ = '../default_runtime.py'

# A run shorter than val_begin ends without validating.
train_cfg = dict(type='IterBasedTrainLoop', val_begin=5000, val_interval=5000)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
# A batch without relations leaves some weights without a gradient on its rank alone.
find_unused_parameters = True
