# The light OWL-ViT model, trained on VRD: 3,780 images' labels without pixels, and 450 images.
_base_ = ['../_base_/models/owlvit.py', '../_base_/default_runtime.py']

_vrd = dict(type='VRDDataset', data_root='vrd')
_steps = [dict(type='RandomFlip'), dict(type='PackSceneGraph')]
_load = dict(type='LoadPhoto')
_labels_only = dict(_vrd, ann_file='annotations_train.json', pipeline=_steps)
_with_images = dict(_vrd, ann_file='annotations_fit.json', pipeline=[_load, *_steps])

train_dataloader = dict(
    batch_size=32,
    num_workers=0,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(type='ConcatDataset', datasets=[_labels_only, _with_images]),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        _vrd, ann_file='annotations_val.json', pipeline=[_load, _steps[1]], test_mode=True
    ),
)
test_dataloader = val_dataloader
val_evaluator = test_evaluator = dict(type='SceneGraphMetric')
del _vrd, _steps, _load, _labels_only, _with_images

train_cfg = dict(type='IterBasedTrainLoop', max_iters=2000, val_interval=2000)
val_cfg, test_cfg = dict(), dict()
default_hooks = dict(checkpoint=dict(interval=250))
