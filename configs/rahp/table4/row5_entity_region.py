# Both levels, without dynamic selection.
_base_ = 'row6_full.py'

model = dict(classifiers=dict(rahp=dict(dynamic_selection=False)))
