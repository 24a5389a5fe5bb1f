# Region-aware prompts alone, all of them.
_base_ = 'row6_full.py'

model = dict(classifiers=dict(rahp=dict(entity_prompts=False, dynamic_selection=False)))
