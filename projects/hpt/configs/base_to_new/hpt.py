_base_ = '../_base_/common.py'

model = dict(
    type='HPT',
    text_encoder=dict(type='HierarchicalTextEncoder', num_global=2, num_descriptions=5),
    image_encoder=dict(type='PromptedImageEncoder', length=2),
    head=dict(type='DualPathHead', average='logits'),
)
