# Faster R-CNN X-101 32x8d FPN, as in Scene-Graph-Benchmark (Tang et al., CVPR 2020).
# Its weights come from tools/model_converters/tang_faster_rcnn.py.
_base_ = 'faster_rcnn.py'

model = dict(
    backbone_weights=None,
    data_preprocessor=dict(mean=[102.9801, 115.9465, 122.7717], std=[1, 1, 1], rgb_to_bgr=True),
    detector=dict(
        inclusive_boxes=True,
        backbone=dict(type='ResNeXt', groups=32, base_width=8),
        rpn_head=dict(
            anchor_generator=dict(
                _delete_=True,
                strides=[4, 8, 16, 32, 64],
                # The original rounds each aspect ratio's sides at the stride, then scales by 8.
                sizes=[
                    [[64, 16], [40, 24], [32, 40], [16, 48]],
                    [[136, 32], [80, 48], [56, 72], [40, 128]],
                    [[264, 64], [160, 104], [112, 144], [72, 224]],
                    [[528, 120], [320, 200], [224, 288], [144, 456]],
                    [[1064, 248], [640, 408], [448, 576], [288, 904]],
                ],
            )
        ),
    ),
)
