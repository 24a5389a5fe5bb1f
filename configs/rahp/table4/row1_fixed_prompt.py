# Neither level of prompts.
_base_ = 'row6_full.py'

model = dict(classifier='fixed_prompt')
