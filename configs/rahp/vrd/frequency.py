# Label-pair frequencies, counted on the 450 images that the other configs here train on.
_base_ = '../table8/rahp_vrd.py'

model = dict(
    classifier=dict(
        _delete_=True,
        type='FrequencyClassifier',
        dataset=dict(type='VRDDataset', data_root='vrd', ann_file='annotations_fit.json'),
    )
)
test_dataloader = dict(dataset=dict(pipeline=[dict(type='PackSceneGraph')]))
