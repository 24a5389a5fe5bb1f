_base_ = ['faster_rcnn.py', 'classifiers.py']

model = dict(
    type='PENet',
    task='predcls',
    frozen=[''],
    relation_head=dict(type='PENetHead', width=2048),
    sampler=dict(total=512, max_related=128),
    classifier='rahp',
    classifiers=dict(_base_.pop('classifiers'), native=dict(type='PrototypeClassifier')),
)
