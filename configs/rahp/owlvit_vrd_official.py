# owlvit_vrd.py on VRD as its authors publish it: json_dataset's files and sg_dataset/ in
# $MMRAHP_DATA/vrd. The two lists name the test images that this project fits and validates on.
_base_ = 'owlvit_vrd.py'

_base_.train_dataloader.dataset.datasets[1].update(
    ann_file='annotations_test.json', only='{{ fileDirname }}/../_base_/names/vrd_fit_photos.txt'
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        ann_file='annotations_test.json',
        only='{{ fileDirname }}/../_base_/names/vrd_val_photos.txt',
    )
)
