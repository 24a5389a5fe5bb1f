# The builtin model `siglip_corpus`, trained on VRD, V-COCO, VSR and text triplets.
_base_ = [
    '../_base_/models/siglip.py',
    '../_base_/names/relation_corpus.py',
    '../_base_/default_runtime.py',
]

train_dataloader = dict(
    batch_size=1,  # An item is a whole batch.
    num_workers=0,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(
        type='RelationCorpus',
        data_root='relation_corpus',
        sources=dict(
            vrd=dict(ann_file='vrd.jsonl', batch_size=256, exhaustive=True),
            vcoco=dict(ann_file='vcoco.jsonl', batch_size=128),
            vsr=dict(ann_file='vsr.jsonl', batch_size=64, balanced=False),
            grounded=dict(ann_file='grounded.jsonl', batch_size=48, contrastive=True),
            factual=dict(ann_file='factual.csv', batch_size=64),
            captions=dict(ann_file='captions.csv', batch_size=64),
        ),
        box_jitter=0.05,
        synonym_probability=0.2,
        synonyms=_base_.pop('synonyms'),
    ),
)
_base_.pop('corpus_objects')
_base_.pop('corpus_predicates')
test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='VRDDataset',
        data_root='vrd',
        ann_file='annotations_val.json',
        pipeline=[dict(type='LoadPhoto'), dict(type='PackSceneGraph')],
        test_mode=True,
    ),
)
test_evaluator, test_cfg = dict(type='SceneGraphMetric'), dict()
custom_hooks = [dict(type='RelationCorpusHook', detector_from='siglip_corpus')]

train_cfg = dict(type='IterBasedTrainLoop', max_iters=3000)
auto_scale_lr = dict(enable=True)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=3e-3, weight_decay=0.25, betas=(0.9, 0.98), fused=True),
    paramwise_cfg=dict(custom_keys={'source.offsets': dict(lr_mult=3, decay_mult=0)}),
    clip_grad=dict(max_norm=2),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.04, by_epoch=False, end=100),
    dict(type='PolyLR', power=1, by_epoch=False),
]
default_hooks = dict(checkpoint=dict(interval=500))
