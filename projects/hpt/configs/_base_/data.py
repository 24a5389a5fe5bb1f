# Base-to-new: train on 16 shots of the base classes, validate on them, test on the new ones.
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    batch_sampler=dict(type='FullBatchSampler'),
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        type='BenchmarkDataset',
        name='eurosat',
        split='train',
        subset='base',
        shots=16,
        seed=1,
        view=dict(type='RandomView', size=224),
    ),
)
test_dataloader = dict(
    batch_size=100,
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        type='BenchmarkDataset',
        name='eurosat',
        split='test',
        subset='new',
        view=dict(type='CenterView', size=224),
    ),
)
# Validation runs once, after the last epoch, and is not used for model selection.
val_dataloader = dict(test_dataloader, dataset=dict(test_dataloader['dataset'], subset='base'))
val_evaluator = test_evaluator = dict(type='Top1Accuracy')
val_cfg = test_cfg = dict()
