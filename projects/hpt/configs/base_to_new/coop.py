_base_ = '../_base_/common.py'

model = dict(type='CoOp', text_encoder=dict(type='ContextTextEncoder', length=16))
optim_wrapper = dict(optimizer=dict(lr=0.002))
train_dataloader = dict(batch_size=32)
train_cfg = dict(max_epochs=200)
