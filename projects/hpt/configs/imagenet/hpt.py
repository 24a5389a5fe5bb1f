_base_ = '../base_to_new/hpt.py'

train_dataloader = dict(batch_size=16, dataset=dict(name='imagenet', subset='all'))
val_dataloader = test_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
optim_wrapper = dict(optimizer=dict(lr=0.001))
train_cfg = dict(max_epochs=3)
