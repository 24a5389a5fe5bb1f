# PE-NET with its own classifier.
_base_ = '../pe_net_vg.py'

model = dict(classifier='native')
