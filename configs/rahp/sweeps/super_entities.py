# Figure 7: the number of super entities. README.md says how to make the three files.
_base_ = 'pe_net_vg_val.py'

sweep = dict(
    key='model.classifiers.rahp.bank.super_entities',
    values=['prompts/vg_10.json', 'prompts/vg_20.json', 'vg30', 'prompts/vg_150.json'],
    labels=['10', '20', '30', 'all'],
)
