default_scope = 'mmrahp'
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
    # The hook deletes the oldest before it writes the newest, so keep at least two.
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2000, max_keep_ckpts=2),
    visualization=dict(type='SceneGraphVisualizationHook', draw=False, interval=50),
)
visualizer = dict(type='SceneGraphVisualizer', vis_backends=[dict(type='LocalVisBackend')])
log_processor = dict(by_epoch=False)
env_cfg = dict(cudnn_benchmark=False)
randomness = dict(seed=0)
load_from = None
resume = False
