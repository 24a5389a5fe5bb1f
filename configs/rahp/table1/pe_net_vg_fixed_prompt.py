# PE-NET with fixed prompts.
_base_ = '../pe_net_vg.py'

model = dict(classifier='fixed_prompt')
