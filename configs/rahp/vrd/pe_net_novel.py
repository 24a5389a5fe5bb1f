# The same without 21 novel predicates, once for each classifier: run it with tools/sweep.py.
_base_ = 'pe_net.py'

train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(novel_predicates='vrd'))
sweep = dict(key='model.classifier', values=['native', 'fixed_prompt', 'rahp'])
