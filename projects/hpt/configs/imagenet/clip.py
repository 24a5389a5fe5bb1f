_base_ = '../base_to_new/clip.py'

val_dataloader = test_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
