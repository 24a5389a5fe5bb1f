# PE-NET with RAHP, SGDet, trained on all predicates.
_base_ = '../pe_net_vg.py'

model = dict(task='sgdet')
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(novel_predicates=None))
