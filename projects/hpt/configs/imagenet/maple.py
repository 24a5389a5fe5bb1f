_base_ = '../base_to_new/maple.py'

model = dict(text_encoder=dict(depth=3))
train_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
val_dataloader = test_dataloader = dict(dataset=dict(name='imagenet', subset='all'))
optim_wrapper = dict(optimizer=dict(lr=0.0026))
train_cfg = dict(max_epochs=2)
