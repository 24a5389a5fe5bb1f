"""Loading a detector from the Hugging Face Hub or a directory, without running its code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mmrahp.encoders.hub import find_local_file, load_pretrained
from mmrahp.models.detectors.huggingface.base import HuggingFaceDetector
from mmrahp.models.detectors.huggingface.closed_set import ClosedSetDetector
from mmrahp.models.detectors.huggingface.zero_shot import (
    GroundingDinoDetector,
    OwlDetector,
    ZeroShotDetector,
)
from mmrahp.utils.errors import InputError
from mmrahp.utils.extras import require_extra

ZERO_SHOT_CLASSES: dict[str, type[HuggingFaceDetector]] = {
    'owlvit': OwlDetector,
    'owlv2': OwlDetector,
    'grounding-dino': GroundingDinoDetector,
    'mm-grounding-dino': GroundingDinoDetector,
}


def load_detector(name: str, device: torch.device) -> HuggingFaceDetector:
    """``name`` is a repository, ``REPOSITORY@REVISION`` or a directory."""
    if os.path.isdir(name) and not find_local_file(name, 'config.json'):
        raise InputError(f'{name}: a detector directory needs a config.json')
    with require_extra('detectors'):
        import transformers

    config = _load_component(transformers.AutoConfig, name)
    # A config can name a Hub repository as its attention kernel, whose code would be run.
    config._attn_implementation = config._experts_implementation = None
    if type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING:
        detector_class = ZERO_SHOT_CLASSES.get(config.model_type, ZeroShotDetector)
        loaders = transformers.AutoModelForZeroShotObjectDetection, transformers.AutoProcessor
    elif type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        detector_class = ClosedSetDetector
        loaders = transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor
    else:
        raise InputError(f'{name}: a {config.model_type} model is not an object detector')
    options = dict(config=config, dtype=torch.float32, output_loading_info=True)
    model, report = _load_component(loaders[0], name, **options)
    if missing := sorted(report['missing_keys']):
        raise InputError(
            f'{name}: it lacks {len(missing)} weights of a {type(model).__name__}, such as '
            f'{missing[0]}'
        )
    model = model.requires_grad_(False).eval().to(device)
    return detector_class(name, model, _load_component(loaders[1], name))


def _load_component(loader: Any, name: str, **options: Any) -> Any:
    try:
        with _silence_transformers():
            return load_pretrained(loader, name, trust_remote_code=False, **options)
    except InputError:
        raise
    except Exception as error:  # A directory's damaged files can fail in any way in transformers.
        cause = str(error).strip().partition('\n')[0]
        raise InputError(f'{name}: it cannot be loaded as a detector: {cause:.300}') from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Its load report and progress bar would precede a one-line error."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {'disable': True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
