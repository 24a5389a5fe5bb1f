# RAHP without training: R is CLIP's feature of the union crop.
model = dict(
    type='TrainingFree',
    vocabulary=None,
    cache_crops=True,
    classifier=dict(
        type='RAHPClassifier',
        bank=dict(type='EmbeddedPromptBank', fill_names=True),
        projection=(),
        temperature=0.01,
        loss=dict(type='CrossEntropyLoss'),
        # Both directions of a pair share one crop; only the labels distinguish them.
        super_pair='labels',
    ),
)
test_cfg = dict(type='TestLoop')
