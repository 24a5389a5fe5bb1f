# Entity-aware prompts alone.
_base_ = 'row6_full.py'

model = dict(classifiers=dict(rahp=dict(region_prompts=False)))
