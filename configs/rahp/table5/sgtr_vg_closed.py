# SGTR+ with RAHP, SGDet, trained on all predicates.
_base_ = '../sgtr_vg.py'

model = dict(task='sgdet')
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(novel_predicates=None))
