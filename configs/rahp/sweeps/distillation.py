# Figure 6: the weight of the distillation loss.
_base_ = 'pe_net_vg_val.py'

sweep = dict(key='model.classifiers.rahp.distillation.loss_weight', values=[0, 1, 5, 20, 50])
