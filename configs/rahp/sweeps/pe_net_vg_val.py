# What the sweeps vary: PE-NET + RAHP, scored on the validation set.
_base_ = '../pe_net_vg.py'

test_dataloader = dict(dataset=dict(subset='val'))
