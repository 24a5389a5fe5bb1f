_base_ = ['data.py', 'schedule.py', 'runtime.py']

model = dict(backbone=dict(name='ViT-B-16-quickgelu', pretrained='openai', precision='auto'))
