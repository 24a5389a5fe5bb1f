_base_ = 'hpt.py'

model = dict(text_encoder=dict(as_paper=True), head=dict(average='probabilities'))
train_dataloader = dict(batch_size=8)
