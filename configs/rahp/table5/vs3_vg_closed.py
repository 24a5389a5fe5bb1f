# VS3 with RAHP, SGDet, trained on all objects and predicates.
_base_ = '../vs3_vg.py'

train_dataloader = val_dataloader = test_dataloader = dict(
    dataset=dict(novel_predicates=None, novel_objects=None)
)
