# What the datasets share: pipelines, loaders and the metric.
train_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='Resize', short_side=600, max_side=1000),
    dict(type='RandomFlip', prob=0.5),
    dict(type='OnePredicatePerPair'),
    dict(type='PackSceneGraph'),
]
test_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='Resize', short_side=600, max_side=1000),
    dict(type='PackSceneGraph'),
]

train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(pipeline=test_pipeline, test_mode=True),
)
test_dataloader = val_dataloader

val_evaluator = dict(type='SceneGraphMetric')
test_evaluator = val_evaluator
