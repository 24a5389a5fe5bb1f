_base_ = '../_base_/common.py'

model = dict(
    type='MaPLe',
    text_encoder=dict(type='ContextTextEncoder', length=2, words='a photo of a', depth=9),
)
optim_wrapper = dict(optimizer=dict(lr=0.0035))
train_dataloader = dict(batch_size=4)
train_cfg = dict(max_epochs=5)
