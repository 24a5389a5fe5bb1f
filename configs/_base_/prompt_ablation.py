# The six rows of the paper's Table 4: entity prompts, region prompts and dynamic selection.
sweep = dict(
    key='model.classifier',
    labels=['fixed', 'EP', 'RP', 'RP DS', 'EP RP', 'EP RP DS'],
    values=[
        dict(entity_prompts=False, region_prompts=False),
        dict(region_prompts=False),
        dict(entity_prompts=False, dynamic_selection=False),
        dict(entity_prompts=False),
        dict(dynamic_selection=False),
        dict(dynamic_selection=True),
    ],
)
