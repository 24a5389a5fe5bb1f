# The same with GPT-4o-mini's descriptions.
_base_ = 'pe_net_vg_gpt35.py'

model = dict(classifiers=dict(rahp=dict(bank=dict(path='prompts/vg_gpt-4o-mini.json'))))
