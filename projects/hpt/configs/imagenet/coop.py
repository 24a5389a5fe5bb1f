_base_ = '../base_to_new/coop.py'

train_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
val_dataloader = test_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
train_cfg = dict(max_epochs=50)
