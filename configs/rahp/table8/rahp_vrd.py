# Training-free RAHP on VRD.
_base_ = [
    '../../_base_/models/training_free.py',
    '../../_base_/datasets/vrd.py',
    '../../_base_/default_runtime.py',
]

train_dataloader = val_dataloader = val_evaluator = None
