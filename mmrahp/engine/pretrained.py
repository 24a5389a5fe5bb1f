"""Starting a run from ``load_from``: finding the file, and loading its compatible weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from logging import Logger
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock
from mmengine.config import Config

from mmrahp.encoders.hub import resolve_model_file
from mmrahp.engine.adoption import align_detector_classes
from mmrahp.engine.checkpoint import (
    find_incompatible_keys,
    format_incompatible_keys,
    read_weights_file,
)
from mmrahp.engine.leakage import validate_novel_names
from mmrahp.utils.errors import InputError
from mmrahp.utils.resources import list_builtin_models

URL_SCHEMES = ('http://', 'https://')


@dataclass
class Pretrained:
    """The checkpoint that a config names as ``load_from``.

    Attributes:
        replaces_backbone: Whether ``model.backbone_weights`` was skipped in its favor.
        allow_random: The config's ``allow_random_frozen_weights``.
    """

    source: str
    checkpoint: dict[str, Any]
    replaces_backbone: bool = False
    allow_random: bool = False

    @classmethod
    def from_cfg(cls, cfg: Config) -> Self:
        """Read the checkpoint, and adapt ``cfg`` to it before the model is built."""
        cfg.load_from = source = select_source(cfg)
        checkpoint = read_weights_file(fetch_weights(source))
        if vocabulary := cfg.model.get('vocabulary'):
            validate_novel_names(checkpoint, vocabulary, source)
        has_backbone = any('backbone.' in key for key in checkpoint['state_dict'])
        replaces_backbone = has_backbone and bool(cfg.model.get('backbone_weights'))
        if replaces_backbone:
            cfg.model.backbone_weights = None
        allow_random = cfg.get('allow_random_frozen_weights', False)
        return cls(source, checkpoint, replaces_backbone, allow_random)

    def load_into(self, model: Any, logger: Logger) -> None:
        """Load the compatible weights, and report the others.

        A model with ``adapt_pretrained(weights)`` renames another toolbox's keys there.
        """
        weights = align_detector_classes(model, self.checkpoint, self.source)
        if hasattr(model, 'adapt_pretrained'):
            weights = model.adapt_pretrained(weights)
        state = model.state_dict()
        compatible = {k: w for k, w in weights.items() if k in state and w.shape == state[k].shape}
        if not compatible:
            raise InputError(f'{self.source}: none of its weights match this model')
        if not self.allow_random:
            self._validate_coverage(model, compatible)
        model.load_state_dict(compatible, strict=False)
        logger.info(f'Loaded {len(compatible)} weights from {self.source}')
        # Frozen batch norms are distributed without their counters, which nothing reads.
        counters = {k: w for k, w in state.items() if k.endswith('.num_batches_tracked')}
        if groups := find_incompatible_keys(state, {**counters, **weights}):
            logger.warning(f'Weights of {self.source}: {format_incompatible_keys(groups, 10)}')

    def _validate_coverage(self, model: Any, compatible: Mapping[str, Any]) -> None:
        """A frozen weight that is not loaded stays random for the whole run."""
        if not isinstance(getattr(model, 'frozen', None), list | tuple):
            return
        # A language model loads its own pretrained weights.
        optional_modules = ('language_model', *getattr(model, 'unused_detector_parts', ()))
        required = [
            f'detector.{name}'
            for name, weight in model.detector.named_parameters()
            if name.partition('.')[0] not in optional_modules
            and (not weight.requires_grad or (self.replaces_backbone and 'backbone.' in name))
        ]
        if missing := [name for name in required if name not in compatible]:
            raise InputError(
                f"{self.source}: it lacks {len(missing)} of the detector's {len(required)} frozen "
                f'or backbone weights, such as {missing[0]}, which would be random. Match '
                'model.detector to the file, or set allow_random_frozen_weights=True'
            )


def select_source(cfg: Config) -> str:
    """``load_from`` is one source, or a list whose first existing entry is used."""
    sources = cfg.load_from if isinstance(cfg.load_from, list | tuple) else [cfg.load_from]
    for source in map(str, sources):
        is_remote = source.startswith(('hf://', *URL_SCHEMES))
        if is_remote or source in list_builtin_models() or Path(source).is_file():
            return source
    hint = (
        cfg.get('load_from_hint') or f'The builtin models are {", ".join(list_builtin_models())}.'
    )
    raise InputError(f'load_from: no such file: {" or ".join(map(str, sources))}. {hint}')


def fetch_weights(source: str) -> Path:
    """A local path for ``source``, which may be a URL or ``hf://NAME``."""
    if source.startswith('hf://'):
        return resolve_model_file(source.removeprefix('hf://'), 'model.safetensors')
    if not source.startswith(URL_SCHEMES):
        return Path(source)
    path = Path(torch.hub.get_dir(), 'checkpoints', source.rpartition('/')[2])
    if path.is_file():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f'{path}.lock'):  # One rank downloads, and the others wait.
        try:
            if not path.is_file():
                torch.hub.download_url_to_file(source, str(path))
                read_weights_file(
                    path
                )  # A dropped connection leaves a truncated file, and no error.
        except (OSError, HTTPException, InputError) as error:
            path.unlink(missing_ok=True)
            raise InputError(
                f'load_from: {source} could not be downloaded ({error}). Give a local file, '
                'or train without one: --cfg-options load_from=None'
            ) from error
    return path
