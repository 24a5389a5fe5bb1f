# Visual Genome with 150 objects and 50 predicates.
_base_ = 'loaders.py'

_vg = dict(type='VGDataset', data_root='vg')
train_dataloader = dict(dataset=dict(_vg, subset='train'))
val_dataloader = dict(dataset=dict(_vg, subset='val'))
test_dataloader = dict(dataset=dict(_vg, subset='test'))
del _vg
