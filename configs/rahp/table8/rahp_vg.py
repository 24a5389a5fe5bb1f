# Training-free RAHP on RECODE's 24 predicates. They count as novel: read the novel/ metrics.
_base_ = [
    '../../_base_/models/training_free.py',
    '../../_base_/datasets/vg.py',
    '../../_base_/default_runtime.py',
]

train_dataloader = val_dataloader = val_evaluator = None

model = dict(novel_only=True)
test_dataloader = dict(dataset=dict(novel_predicates='vg150-recode'))
