"""MMDetection's detectors, adapted to expose their intermediate features to relation heads.

No other package imports mmcv or mmdet, so the compatibility patches are always installed first.
"""

from mmrahp.utils.extras import require_extra

with require_extra('hosts'):
    from mmrahp.models.detectors.mmdetection import compatibility

    compatibility.install()
