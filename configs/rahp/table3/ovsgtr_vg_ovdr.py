# OvSGTR + RAHP with novel objects too.
_base_ = '../ovsgtr_vg.py'

model = dict(detector=dict(denoise=False))
train_dataloader = val_dataloader = test_dataloader = dict(
    dataset=dict(novel_objects='vg150-ovsgtr')
)
