default_scope = 'mmrahp'
custom_imports = dict(imports=['mmrahp_hpt.datasets', 'mmrahp_hpt.engine', 'mmrahp_hpt.models'])
custom_hooks = [dict(type='ClassSetHook'), dict(type='EpochSeedHook')]
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=10),
    # The hook deletes the oldest before it writes the newest, so keep at least two.
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=2),
)
randomness = dict(seed=1)
load_from = None
resume = False
