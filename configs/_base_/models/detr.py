# DETR on ResNet-101.
_attention = dict(embed_dims=256, num_heads=8, dropout=0.1, batch_first=True)
_ffn = dict(embed_dims=256, feedforward_channels=2048, ffn_drop=0.1)
model = dict(
    vocabulary=None,
    backbone_weights='timm/resnet101.a1_in1k',
    detector=dict(
        num_queries=100,
        backbone=dict(
            type='ResNet',
            depth=101,
            out_indices=(3,),
            frozen_stages=1,
            norm_cfg=dict(type='BN', requires_grad=False),
            norm_eval=True,
        ),
        neck=dict(
            type='ChannelMapper', in_channels=[2048], out_channels=256, kernel_size=1, act_cfg=None
        ),
        encoder=dict(num_layers=6, layer_cfg=dict(self_attn_cfg=_attention, ffn_cfg=_ffn)),
        decoder=dict(
            num_layers=6,
            layer_cfg=dict(self_attn_cfg=_attention, cross_attn_cfg=_attention, ffn_cfg=_ffn),
        ),
        positional_encoding=dict(num_feats=128, normalize=True),
        bbox_head=dict(
            type='DETRHead',
            embed_dims=256,
            loss_cls=dict(type='CrossEntropyLoss', bg_cls_weight=0.1, class_weight=1.0),
            loss_bbox=dict(type='L1Loss', loss_weight=5.0),
            loss_iou=dict(type='GIoULoss', loss_weight=2.0),
        ),
        train_cfg=dict(
            assigner=dict(
                type='HungarianAssigner',
                match_costs=[
                    dict(type='ClassificationCost', weight=1.0),
                    dict(type='BBoxL1Cost', weight=5.0, box_format='xywh'),
                    dict(type='IoUCost', iou_mode='giou', weight=2.0),
                ],
            )
        ),
        test_cfg=dict(max_per_img=100),
    ),
)
del _attention, _ffn
