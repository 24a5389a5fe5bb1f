# Figure 5: how many descriptions are selected. No embedded list is as long as 100.
_base_ = 'pe_net_vg_val.py'

sweep = dict(key='model.classifiers.rahp.k', values=[1, 3, 5, 100])
