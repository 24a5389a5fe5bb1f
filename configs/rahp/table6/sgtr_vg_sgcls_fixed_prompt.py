# SGTR+ with fixed prompts.
_base_ = 'sgtr_vg_sgcls.py'

model = dict(classifier='fixed_prompt')
