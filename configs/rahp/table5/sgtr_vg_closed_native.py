# SGTR+ with its own classifier.
_base_ = 'sgtr_vg_closed.py'

model = dict(classifier='native')
