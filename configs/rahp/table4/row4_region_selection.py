# Region-aware prompts with dynamic selection.
_base_ = 'row6_full.py'

model = dict(classifiers=dict(rahp=dict(entity_prompts=False)))
