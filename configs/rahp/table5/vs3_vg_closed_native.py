# VS3 with its own classifier and frequency bias.
_base_ = 'vs3_vg_closed.py'

model = dict(classifier='closed_set')
