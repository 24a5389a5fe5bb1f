# PE-NET + RAHP, SGDet, scored on the validation set. The paper's text names OvSGTR's split for
# SGDet, but this table's totals fit only the rare split; README.md has the calculation.
_base_ = '../pe_net_vg.py'

model = dict(task='sgdet')
test_dataloader = dict(dataset=dict(subset='val'))
