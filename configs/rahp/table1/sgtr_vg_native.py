# SGTR+ with its own classifier.
_base_ = '../sgtr_vg.py'

model = dict(classifier='native')
