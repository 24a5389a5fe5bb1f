# SGTR+ with fixed prompts.
_base_ = '../sgtr_vg.py'

model = dict(classifier='fixed_prompt')
