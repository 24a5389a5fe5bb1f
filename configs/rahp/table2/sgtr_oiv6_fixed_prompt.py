# SGTR+ with fixed prompts.
_base_ = '../sgtr_oiv6.py'

model = dict(classifier='fixed_prompt')
