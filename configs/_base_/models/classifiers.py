# The two classifiers that every host supports besides its native one, with the paper's values.
_distillation = dict(type='DistillationLoss', loss_weight=20.0, target='image')
classifiers = dict(
    fixed_prompt=dict(type='FixedPromptClassifier', distillation=_distillation),
    rahp=dict(
        type='RAHPClassifier',
        bank=dict(type='EmbeddedPromptBank', super_entities='vg30', fill_names=True),
        k=3,
        alpha=0.25,
        exact=True,
        distillation=_distillation,
    ),
)
del _distillation
