# SGTR+ with its own classifier.
_base_ = 'sgtr_vg_sgcls.py'

model = dict(classifier='native')
