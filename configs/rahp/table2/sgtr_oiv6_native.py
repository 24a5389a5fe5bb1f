# SGTR+ with its own classifier.
_base_ = '../sgtr_oiv6.py'

model = dict(classifier='native')
