# VS3 with its own classifier.
_base_ = '../vs3_vg.py'

model = dict(classifier='native')
