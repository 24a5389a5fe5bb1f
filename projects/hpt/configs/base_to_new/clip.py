_base_ = '../_base_/common.py'

model = dict(type='ZeroShotCLIP')
train_dataloader = train_cfg = optim_wrapper = param_scheduler = None
