# OvSGTR with its own classifier.
_base_ = '../ovsgtr_vg.py'

model = dict(classifier='native')
