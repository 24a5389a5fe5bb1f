_base_ = '../base_to_new/cocoop.py'

train_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
val_dataloader = test_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
