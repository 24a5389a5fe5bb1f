# The paper's claim at a small scale: PE-NET with the paper's classifier settings, trained on VRD's
# base predicates. Run it with tools/sweep.py; docs/hosts.md says how to build vrd_coco.
_base_ = 'pe_net.py'

_prompt_cfg = dict(
    temperature=0.07, loss=dict(type='FocalLoss'), distillation=dict(loss_weight=20.0)
)
model = dict(
    sampler=dict(fixed_unrelated=True),
    classifiers=dict(
        fixed_prompt=_prompt_cfg,
        rahp=dict(_prompt_cfg, bank=dict(fill_names=True), select_with='union'),
    ),
)

# One size and no flip, so that CLIP encodes each crop once.
_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='Resize', size=(256, 256)),
    dict(type='PackSceneGraph'),
]
_data = dict(type='VRDDataset', novel_predicates='vrd', pipeline=_pipeline)
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        _delete_=True,
        type='ConcatDataset',
        datasets=[
            dict(_data, data_root='vrd_coco', ann_file='annotations_train.json'),
            dict(_data, data_root='vrd', ann_file='annotations_fit.json'),
        ],
    ),
)
val_dataloader = test_dataloader = dict(dataset=_data)
del _prompt_cfg, _pipeline, _data

train_cfg = dict(max_iters=600)

_variants = {
    'fixed prompt': dict(classifier='fixed_prompt'),
    'entity prompts': dict(classifiers=dict(rahp=dict(region_prompts=False))),
    'RAHP': dict(classifier='rahp'),
    'RAHP, union target': dict(classifiers=dict(rahp=dict(distillation=dict(target='union')))),
}
sweep = dict(key='model', labels=list(_variants), values=list(_variants.values()), seeds=[0, 1, 2])
del _variants
