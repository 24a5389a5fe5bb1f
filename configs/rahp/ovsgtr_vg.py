# Table 1: OvSGTR + RAHP, SGDet, with 15 novel predicates.
_base_ = [
    '../_base_/models/ovsgtr.py',
    '../_base_/datasets/vg.py',
    '../_base_/schedules/ovsgtr.py',
]

load_from = (
    'https://download.openmmlab.com/mmdetection/v3.0/grounding_dino/'
    'groundingdino_swint_ogc_mmdet-822d7e9d.pth'
)
# An OvSGTR checkpoint whose knowledge is retained; in the original, the one that load_from names.
teacher = None

_data = dict(split_key='split_GLIPunseen', novel_predicates='vg150-ovsgtr')
_resize = dict(type='Resize', short_side=800, max_side=1333)
_load, _pack = dict(type='LoadPhoto'), dict(type='PackSceneGraph')
train_pipeline = [
    _load,
    dict(type='RandomFlip'),
    dict(type='RandomCrop'),
    dict(_resize, short_side=list(range(480, 801, 32))),
    _pack,
]
test_pipeline = [_load, _resize, _pack]
# As in the original OvSGTR, a relation of two disjoint boxes is removed in training only.
train_dataloader = dict(
    batch_size=4, dataset=dict(_data, overlapping_only=True, pipeline=train_pipeline)
)
val_dataloader = test_dataloader = dict(dataset=dict(_data, pipeline=test_pipeline))
del _data, _resize, _load, _pack
