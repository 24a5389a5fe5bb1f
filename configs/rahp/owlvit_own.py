# The light OWL-ViT model on your own images and names: see docs/own-data.md.
_base_ = ['../_base_/models/owlvit.py', '../_base_/default_runtime.py']

_own = dict(type='JsonLinesDataset', data_root='own')
_load, _pack = dict(type='LoadPhoto'), dict(type='PackSceneGraph')
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(_own, ann_file='train.jsonl', pipeline=[_load, dict(type='RandomFlip'), _pack]),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(_own, ann_file='val.jsonl', pipeline=[_load, _pack], test_mode=True),
)
val_evaluator = test_evaluator = dict(type='SceneGraphMetric')
del _own, _load, _pack

# Predict your names alone, without the shipped model's everyday ones.
model = dict(defaults=dict(extra_objects=()))

# Start from the shipped head, at a lower rate.
load_from = 'owlvit_vrd'
optim_wrapper = dict(optimizer=dict(lr=1e-3))
train_cfg = dict(type='IterBasedTrainLoop', max_iters=200, val_interval=200)
val_cfg, test_cfg = dict(), dict()
