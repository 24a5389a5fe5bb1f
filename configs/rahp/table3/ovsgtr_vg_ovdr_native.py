# OvSGTR with its own classifier.
_base_ = 'ovsgtr_vg_ovdr.py'

model = dict(classifier='native')
