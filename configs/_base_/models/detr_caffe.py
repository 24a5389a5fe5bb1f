# The DETR of SGTR (Li et al., CVPR 2022): MSRA's ResNet-101, which strides in the 1x1 convolution.
# Its weights come from tools/model_converters/sgtr_detr.py.
_base_ = 'detr.py'

model = dict(
    backbone_weights=None,
    data_preprocessor=dict(
        mean=[103.53, 116.28, 123.675], std=[1, 1, 1], rgb_to_bgr=True, pad_size_divisor=1
    ),
    detector=dict(
        backbone=dict(style='caffe'),
    ),
)
