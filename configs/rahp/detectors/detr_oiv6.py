# The same on Open Images v6.
_base_ = 'detr_vg.py'

_oiv6 = dict(_delete_=True, type='OpenImagesDataset', data_root='oiv6')
_base_.train_dataloader.dataset.pipeline[1].short_side = list(range(480, 721, 48))
_base_.test_dataloader.dataset.pipeline[1].short_side = 720
_test = dict(_oiv6, pipeline=_base_.test_dataloader.dataset.pipeline, test_mode=True)
train_dataloader = dict(
    dataset=dict(
        _oiv6,
        ann_file='annotations/vrd-train-anno.json',
        pipeline=_base_.train_dataloader.dataset.pipeline,
        require_relations=False,
    )
)
val_dataloader = dict(dataset=dict(_test, ann_file='annotations/vrd-val-anno.json'))
test_dataloader = dict(dataset=dict(_test, ann_file='annotations/vrd-test-anno.json'))
del _oiv6, _test

train_cfg = dict(max_iters=1_185_000)
_base_.param_scheduler[0].milestones = [790_000]
