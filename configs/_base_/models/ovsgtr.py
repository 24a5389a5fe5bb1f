# OvSGTR on Grounding DINO Swin-T.
_base_ = ['swin_t.py', 'classifiers.py']

_attention = dict(embed_dims=256, num_heads=8, dropout=0.0)
_ffn = dict(embed_dims=256, feedforward_channels=2048)
model = dict(
    type='OvSGTR',
    vocabulary=None,
    task='sgdet',
    frozen=['backbone', 'language_model'],
    detector=dict(
        num_queries=900,
        with_box_refine=True,
        as_two_stage=True,
        denoise=True,
        rank_with_predicates=True,
        checkpoint_activations=True,
        backbone=_base_.pop('swin_t'),
        neck=dict(
            type='ChannelMapper',
            in_channels=[192, 384, 768],
            out_channels=256,
            kernel_size=1,
            num_outs=4,
            bias=True,
            act_cfg=None,
            norm_cfg=dict(type='GN', num_groups=32),
        ),
        language_model=dict(
            type='BertModel',
            name='google-bert/bert-base-uncased',
            max_tokens=512,
            pad_to_max=False,
            use_sub_sentence_represent=True,
            special_tokens_list=['[CLS]', '[SEP]', '.', '?'],
        ),
        encoder=dict(
            num_layers=6,
            layer_cfg=dict(self_attn_cfg=_attention, ffn_cfg=_ffn),
            text_layer_cfg=dict(
                self_attn_cfg=dict(_attention, num_heads=4),
                ffn_cfg=dict(_ffn, feedforward_channels=1024),
            ),
            fusion_layer_cfg=dict(v_dim=256, l_dim=256, embed_dim=1024, num_heads=4),
        ),
        decoder=dict(
            num_layers=6,
            post_norm_cfg=None,
            layer_cfg=dict(
                self_attn_cfg=_attention,
                cross_attn_text_cfg=_attention,
                cross_attn_cfg=_attention,
                ffn_cfg=_ffn,
            ),
        ),
        positional_encoding=dict(num_feats=128, normalize=True, offset=0.0, temperature=20),
        bbox_head=dict(
            type='GroundingDINOHead',
            sync_cls_avg_factor=True,
            loss_cls=dict(type='FocalLoss', gamma=2.0, alpha=0.25, loss_weight=2.0),
            loss_bbox=dict(type='L1Loss', loss_weight=5.0),
            loss_iou=dict(type='GIoULoss', loss_weight=2.0),
        ),
        dn_cfg=dict(box_noise_scale=1.0, group_cfg=dict(dynamic=True, num_dn_queries=100)),
        train_cfg=dict(
            assigner=dict(
                type='HungarianAssigner',
                match_costs=[
                    dict(type='BinaryFocalLossCost', weight=1.0),
                    dict(type='BBoxL1Cost', weight=5.0, box_format='xywh'),
                    dict(type='IoUCost', iou_mode='giou', weight=2.0),
                ],
            )
        ),
        test_cfg=dict(nms_pre=300, nms=dict(iou_threshold=0.5), max_per_img=100),
    ),
    relation_head=dict(type='OvSGTRHead', hidden=2048),
    sampler=dict(total=64),
    classifier='rahp',
    classifiers=dict(
        _base_.pop('classifiers'),
        native=dict(type='TokenClassifier'),
        closed_set=dict(type='FrequencyBiasClassifier'),
    ),
)
del _attention, _ffn
# OvSGTR divides by the number of pairs, so the focal loss is summed over predicates.
model['classifiers']['rahp']['loss'] = dict(type='FocalLoss', over_classes='sum')
model['classifiers']['fixed_prompt']['loss'] = dict(type='FocalLoss', over_classes='sum')
