# Figure 4: the weight of the region score.
_base_ = 'pe_net_vg_val.py'

sweep = dict(key='model.classifiers.rahp.alpha', values=[0, 0.25, 0.5, 0.75, 1])
