"""Loading a scene-graph model for prediction."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmrahp.apis.model_names import FAST_GRID, FAST_MODEL, resolve_model_name
from mmrahp.datasets.transforms import Resize
from mmrahp.encoders.precision import get_default_device
from mmrahp.engine.checkpoint import load_model
from mmrahp.models.detectors.owlvit import OwlViTDetector
from mmrahp.models.generators.base import SceneGraphGenerator
from mmrahp.utils.errors import InputError


def load_generator(
    model: str | Path | None, bank: str | Path | None = None, repeatable: bool = False
) -> Any:
    """The model of a builtin name or a checkpoint; the default one for None."""
    # Building draws random numbers, which must not change the caller's.
    with torch.random.fork_rng(devices=[]):
        generator: Any = load_model(resolve_model_name(model), bank)
    if not issubclass(type(generator), SceneGraphGenerator):
        raise InputError(f'{model}: a {type(generator).__name__} does not make scene graphs')
    # The cache is for training. Features of a user's images are not written to disk.
    generator.set_feature_caching(False)
    if isinstance(detector := getattr(generator, 'detector', None), OwlViTDetector):
        detector.repeatable = repeatable
        detector.grid = FAST_GRID if model == FAST_MODEL else detector.grid
    return generator


def parse_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return get_default_device()
    if not str(device).startswith(('cpu', 'cuda')):
        raise InputError(f'the device {device!r} cannot be used: only cpu and cuda are supported')
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f'the device {device!r} cannot be used: {cause}') from error


def build_test_resize(cfg: Mapping[str, Any]) -> Callable[[Image.Image], Image.Image]:
    """The resizing that a model's config applies at test time."""
    dataset = (cfg.get('test_dataloader') or {}).get('dataset', {})
    steps = [step for step in dataset.get('pipeline', ()) if step.get('type') == 'Resize']
    resizes = [Resize(**{k: v for k, v in step.items() if k != 'type'}) for step in steps]

    def resize(image: Image.Image) -> Image.Image:
        results: dict[str, Any] = dict(
            img=image, img_shape=image.size[::-1], scale_factor=(1, 1), bboxes=np.zeros((0, 4))
        )
        for step in resizes:
            results = step(results)
        return results['img']

    return resize
