# RECODE under the same protocol.
_base_ = 'rahp_vg.py'

model = dict(classifier=dict(_delete_=True, type='RECODEClassifier'))
