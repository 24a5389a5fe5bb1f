# Table 2: SGTR+ with RAHP on Open Images v6, SGDet, with 21 novel predicates.
_base_ = [
    '../_base_/models/sgtr.py',
    '../_base_/datasets/oiv6.py',
    '../_base_/schedules/sgtr.py',
]

model = dict(
    frozen=['backbone'],
    one_predicate=True,
    detector=dict(bbox_head=dict(loss_bbox=dict(loss_weight=5.0), loss_iou=dict(loss_weight=2.0))),
    criterion=dict(candidates=40, centre_cost=1.0, giou_cost=1.25, fit_cost=0.0, box_weight=0.3),
    classifiers=dict(
        native=dict(loss=dict(type='CrossEntropyLoss', background_weight=0.08)),
        rahp=dict(bank=dict(super_entities='oiv6')),
    ),
)
# The first file that exists is used, with the detector architecture that it describes.
load_from = ['work_dirs/detr_oiv6/iter_1185000.pth', 'work_dirs/pretrained/detr_oiv6.pth']
load_from_hint = (
    "Either convert SGTR's DETR (docs/checkpoints.md says where to get it): "
    '`python tools/model_converters/sgtr_detr.py FILE`, or train a detector: '
    '`bash tools/dist_train.sh configs/rahp/detectors/detr_oiv6.py 4`.'
)

train_cfg = dict(max_iters=240_000)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
_base_.param_scheduler[0].end = 300
_base_.param_scheduler[1].milestones = [60_000, 110_000]

train_dataloader = dict(batch_size=6, dataset=dict(novel_predicates='oiv6'))
val_dataloader = test_dataloader = dict(dataset=dict(novel_predicates='oiv6'))
_base_.train_dataloader.dataset.pipeline[1].short_side = list(range(480, 721, 48))
_base_.val_dataloader.dataset.pipeline[1].short_side = 720
_base_.test_dataloader.dataset.pipeline[1].short_side = 720
