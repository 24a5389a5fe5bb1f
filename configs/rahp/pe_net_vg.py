# Table 1: PE-NET + RAHP, PredCls, with 15 novel predicates.
_base_ = [
    '../_base_/models/pe_net.py',
    '../_base_/datasets/vg.py',
    '../_base_/schedules/pe_net.py',
]

# The first file that exists is used, with the detector architecture that it describes.
load_from = ['work_dirs/faster_rcnn_vg/iter_50000.pth', 'work_dirs/pretrained/faster_rcnn_vg.pth']
load_from_hint = (
    "Either convert Tang's Faster R-CNN (docs/checkpoints.md says where to get it): "
    '`python tools/model_converters/tang_faster_rcnn.py model_final.pth`, or train a detector: '
    '`bash tools/dist_train.sh configs/rahp/detectors/faster_rcnn_vg.py 4`.'
)

# Workers on a GPU only: on the CPU, each would keep a stale copy of the 1.5 GB of weights alive.
train_dataloader = val_dataloader = test_dataloader = dict(
    num_workers='auto', dataset=dict(novel_predicates='vg150-rare')
)
