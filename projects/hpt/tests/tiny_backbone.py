"""CLIP's architecture with fixed random weights: twelve narrow blocks, and four patches."""

from functools import cache, cached_property

import numpy as np
import open_clip
import torch
from mmrahp_hpt.backbone.clip import Backbone, get_backbone

from mmrahp.encoders.clip import CLIP

NAME = 'ViT-B-16-quickgelu'


class TinyCLIP(CLIP):
    embed_dim = 24

    @cached_property
    def model(self):
        vision_cfg = dict(layers=12, width=48, head_width=16, patch_size=112)
        text_cfg = dict(layers=12, width=32, heads=2)
        with torch.random.fork_rng(devices=[]):
            model = open_clip.CLIP(self.embed_dim, vision_cfg, text_cfg, quick_gelu=True)
        model.eval().requires_grad_(False)
        # The checkpoints in data/ need these weights, and NumPy never changes this stream.
        generator = np.random.RandomState(0)
        for name, weight in sorted(model.named_parameters()):
            if weight.ndim > 1 or name.endswith(('bias', 'embedding')):
                std = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.02
                weight.copy_(torch.from_numpy(generator.normal(0, std, weight.shape)))
        model.visual.preprocess_cfg = dict(mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
        return model


TINY_CLIP = TinyCLIP(torch.device('cpu'), NAME, 'random')
_build_backbone = cache(Backbone)


def get_tiny_backbone(name=NAME, precision='auto', **options):
    """``get_backbone``, with ``TINY_CLIP`` for the default ``name``, in float32 by default."""
    if name != NAME:
        return get_backbone(name, precision=precision, **options)
    return _build_backbone(TINY_CLIP, torch.bfloat16 if precision == 'bfloat16' else torch.float32)
