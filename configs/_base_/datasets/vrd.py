# VRD, on this project's cut of the official test images: 450 to fit and 250 to validate.
_base_ = 'loaders.py'

_vrd = dict(type='VRDDataset', data_root='vrd')
train_dataloader = dict(dataset=dict(_vrd, ann_file='annotations_fit.json'))
val_dataloader = dict(dataset=dict(_vrd, ann_file='annotations_val.json'))
test_dataloader = val_dataloader
del _vrd
