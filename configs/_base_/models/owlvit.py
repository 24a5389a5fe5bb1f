# The light OWL-ViT model, with its optimizer. A config adds the data and the number of iterations.
_base_ = '../names/everyday.py'

model = dict(
    type='OwlViTGenerator',
    vocabulary=None,
    task='sgdet',
    detector=dict(name='google/owlvit-base-patch32'),
    adapter=dict(max_objects=40),
    relation_head=dict(type='PairContextHead', width=128, layers=2),
    classifier=dict(
        type='TransferClassifier',
        bank=dict(type='EmbeddedPromptBank', super_entities='coarse', natural_phrases=True),
        select_with='relation',
        super_pair='labels',
        projection=(128,),
        # Plain binary cross-entropy, so that the scores are probabilities.
        loss=dict(type='FocalLoss', alpha=None, gamma=0, over_classes='sum'),
        rarity_bonus=0.02,
    ),
    paraphrases=_base_.paraphrases,
    box_jitter=0.03,
    cache_patches=True,
    defaults=dict(threshold=0.05, given_boxes_threshold=0.1, extra_objects=_base_.everyday_objects),
)
# The learning rate is for one process.
auto_scale_lr = dict(enable=True)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=4e-3, weight_decay=0.4, betas=(0.9, 0.98), fused=True),
    paramwise_cfg=dict(
        custom_keys={
            'adapter.correction_weight': dict(lr_mult=1.25, decay_mult=2.5),
            'relation_head.look': dict(lr_mult=0.04, decay_mult=25),
        }
    ),
)
# A short warm-up, and a straight line to zero at the last iteration.
param_scheduler = [
    dict(type='LinearLR', start_factor=0.025, by_epoch=False, end=40),
    dict(type='PolyLR', power=1, by_epoch=False),
]
