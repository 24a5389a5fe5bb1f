# A relation head on SigLIP 2's regions. A config adds the corpus and the schedule.
_base_ = ['owlvit_calibrated.py', '../names/siglip_vocabulary.py']

_text_prior = dict(prior_weight=0.001, min_odds=0.001, odds_scale=0.6)
model = dict(
    type='RegionGenerator',
    vocabulary=None,
    task='predcls',
    encoder=dict(type='SigLIP2'),
    cache_tokens=True,
    detector=dict(_base_.pop('detector'), cache_patches=True, max_objects=30),
    relation_head=dict(type='RegionHead', width=192, depth=2),
    classifier=dict(
        type='UnionRAHPClassifier',
        bank=dict(
            type='EmbeddedPromptBank',
            super_entities='person_object',
            natural_phrases=True,
            templates=dict(
                entity='a photo of {subject} {predicate} {object}.',
                region='a region that reflects {description}.',
            ),
        ),
        adapter=dict(noise=0.12),
    ),
    # VSR's statements are balanced, so its intercepts are not priors for test time. Those of the
    # captions matter only for a predicate that neither VRD nor V-COCO labels.
    sources=dict(
        vrd=dict(bce_weight=1.5, softmax_weight=1.0, prior_weight=1.0, min_odds=5e-4, odds_scale=3),
        vcoco=dict(bce_weight=2.0, learn_intercepts=True, prior_weight=3.0),
        vsr=dict(bce_weight=1.5, learn_intercepts=True),
        grounded=dict(softmax_weight=0.4),
        factual=dict(_text_prior, softmax_weight=0.6),
        captions=dict(_text_prior, softmax_weight=0.6),
    ),
    defaults=dict(
        threshold=0.5,
        given_boxes_threshold=0.5,
        min_relations=2,
        objects=_base_.pop('default_objects'),
        predicates=_base_.pop('default_predicates'),
    ),
)
del _text_prior
