# Table 1: SGTR+ with RAHP, PredCls, with 15 novel predicates.
_base_ = [
    '../_base_/models/sgtr.py',
    '../_base_/datasets/vg.py',
    '../_base_/schedules/sgtr.py',
]

model = dict(task='predcls')
# The first file that exists is used, with the detector architecture that it describes.
load_from = ['work_dirs/detr_vg/iter_540000.pth', 'work_dirs/pretrained/detr_vg.pth']
load_from_hint = (
    "Either convert SGTR's DETR (docs/checkpoints.md says where to get it): "
    '`python tools/model_converters/sgtr_detr.py FILE`, or train a detector: '
    '`bash tools/dist_train.sh configs/rahp/detectors/detr_vg.py 4`.'
)

train_dataloader = dict(batch_size=6, dataset=dict(novel_predicates='vg150-rare'))
val_dataloader = test_dataloader = dict(dataset=dict(novel_predicates='vg150-rare'))
_base_.train_dataloader.dataset.pipeline[1].short_side = [480, 512, 544, 576, 600]
