# Open Images v6 as PySGG prepared it, with 601 objects and 30 predicates.
_base_ = 'loaders.py'

_oiv6 = dict(type='OpenImagesDataset', data_root='oiv6')
train_dataloader = dict(dataset=dict(_oiv6, ann_file='annotations/vrd-train-anno.json'))
val_dataloader = dict(dataset=dict(_oiv6, ann_file='annotations/vrd-val-anno.json'))
test_dataloader = dict(dataset=dict(_oiv6, ann_file='annotations/vrd-test-anno.json'))
del _oiv6

val_evaluator = dict(open_images=True)
test_evaluator = val_evaluator
