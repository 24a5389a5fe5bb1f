# Table 3: VS3 + RAHP, SGDet, with 45 novel objects and 15 novel predicates.
_base_ = [
    '../_base_/models/vs3.py',
    '../_base_/datasets/vg.py',
    '../_base_/schedules/vs3.py',
]

load_from = 'https://download.openmmlab.com/mmdetection/v3.0/glip/glip_tiny_mmdet-c24ce662.pth'

_data = dict(
    split_key='split_GLIPunseen', novel_predicates='vg150-ovsgtr', novel_objects='vg150-ovsgtr'
)
_resize = dict(type='Resize', short_side=800, max_side=1333)
_load, _pack = dict(type='LoadPhoto'), dict(type='PackSceneGraph')
train_pipeline = [_load, dict(_resize, short_side=[480, 560, 640, 720, 800]), _pack]
test_pipeline = [_load, _resize, _pack]
train_dataloader = dict(batch_size=8, dataset=dict(_data, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(_data, pipeline=test_pipeline))
del _data, _resize, _load, _pack
