_base_ = ['detr.py', 'classifiers.py']

model = dict(
    type='SGTR',
    task='sgdet',
    frozen=['backbone', 'neck', 'encoder', 'decoder', 'query_embedding'],
    detector=dict(bbox_head=dict(loss_bbox=dict(loss_weight=1.0), loss_iou=dict(loss_weight=1.0))),
    relation_head=dict(type='SGTRHead', spatial_cue=True, learned_links=True),
    criterion=dict(candidates=25),
    classifier='rahp',
    classifiers=dict(
        _base_.pop('classifiers'), native=dict(type='LinearClassifier', loss=dict(type='FocalLoss'))
    ),
)
