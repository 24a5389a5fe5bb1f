_base_ = '../_base_/common.py'

model = dict(
    type='CoCoOp', text_encoder=dict(type='ContextTextEncoder', length=4, words='a photo of a')
)
optim_wrapper = dict(optimizer=dict(lr=0.002))
train_dataloader = dict(batch_size=1)
