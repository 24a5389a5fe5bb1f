# VS3 on GLIP-T.
_base_ = ['swin_t.py', 'classifiers.py']

model = dict(
    type='VS3',
    vocabulary=None,
    task='sgdet',
    frozen=['backbone', 'neck', 'language_model'],
    detector=dict(
        checkpoint_activations=True,
        bilinear_upsampling=True,
        backbone=_base_.pop('swin_t'),
        neck=dict(
            type='FPN',
            in_channels=[192, 384, 768],
            out_channels=256,
            num_outs=5,
            add_extra_convs='on_output',
            relu_before_extra_convs=True,
        ),
        language_model=dict(
            type='BertModel', name='google-bert/bert-base-uncased', max_tokens=512, pad_to_max=False
        ),
        bbox_head=dict(
            type='ATSSVLFusionHead',
            lang_model_name='google-bert/bert-base-uncased',
            in_channels=256,
            feat_channels=256,
            early_fuse=True,
            num_dyhead_blocks=6,
            anchor_generator=dict(
                type='AnchorGenerator',
                ratios=[1.0],
                octave_base_scale=8,
                scales_per_octave=1,
                strides=[8, 16, 32, 64, 128],
                center_offset=0.5,
            ),
            bbox_coder=dict(type='DeltaXYWHBBoxCoderForGLIP', target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(type='FocalLoss', use_sigmoid=True, gamma=2.0, alpha=0.25),
            loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
        ),
        train_cfg=dict(
            assigner=dict(
                type='ATSSAssigner', topk=9, iou_calculator=dict(type='BboxOverlaps2D_GLIP')
            ),
            pos_weight=-1,
        ),
        test_cfg=dict(nms_pre=1000, score_thr=0.05, nms=dict(iou_threshold=0.5), max_per_img=36),
    ),
    relation_head=dict(type='VS3Head', width=256),
    sampler=dict(unrelated_ratio=3),
    classifier='rahp',
    classifiers=dict(
        _base_.pop('classifiers'),
        native=dict(type='LinearClassifier'),
        closed_set=dict(type='FrequencyBiasClassifier'),
    ),
)
