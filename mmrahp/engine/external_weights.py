"""Omitting from a checkpoint the weights that still equal those on the Hugging Face Hub.

A checkpoint's ``published`` names a ``repository`` and the ``prefix`` of its weights in the model.
On disk it also lists the ``keys`` that were omitted, with their ``sha256`` and the ``revision``
that they came from, so the checkpoint also pins a repository that is not in ``PINS``.
"""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mmrahp.encoders import hub
from mmrahp.utils.errors import InputError

FILENAME = hub.WEIGHTS_FILENAME


def strip_external_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint as it is written. Weights from a local directory are never omitted."""
    stripped = {key: value for key, value in checkpoint.items() if key != 'published'}
    source = checkpoint.get('published')
    path = source and hub.find_cached_file(_get_model_name(source), FILENAME)
    if not source or not path:
        return stripped
    weights, external = checkpoint['state_dict'], _load_weights(path, source['prefix'])
    unchanged = {k: w for k, w in external.items() if k in weights and _is_equal(weights[k], w)}
    if not unchanged:
        return stripped
    return {
        **stripped,
        'state_dict': {key: weight for key, weight in weights.items() if key not in unchanged},
        'published': {
            **source,
            'revision': hub.get_commit_hash(path),
            'keys': list(unchanged),
            'sha256': _compute_digest(unchanged),
        },
    }


def restore_external_weights(checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any]:
    """Add the omitted weights to the ``checkpoint`` that was read from ``path``."""
    if 'format_version' not in checkpoint or not (source := checkpoint.get('published')):
        return checkpoint
    for weights_path in _iterate_candidates(_get_model_name(source)):
        external = _load_weights(weights_path, source['prefix'])
        omitted = {key: external[key] for key in source['keys'] if key in external}
        if _compute_digest(omitted) == source['sha256']:
            return {**checkpoint, 'state_dict': {**omitted, **checkpoint['state_dict']}}
    raise InputError(f'{path}: it was trained on another version of {_get_model_name(source)}')


def _get_model_name(source: Mapping[str, Any]) -> str:
    repository, revision = hub.parse_model_name(source['repository'])
    return f'{repository}@{source.get("revision", revision)}'


def _iterate_candidates(name: str) -> Iterator[Path]:
    """Yield the files that may hold the omitted weights, downloading only as the last resort.

    A checkpoint without a ``revision`` was trained on the default branch, as it was cached then.
    """
    if not hub.find_local_file(name, FILENAME):
        for cached_name in (name, f'{hub.parse_model_name(name)[0]}@main'):
            if hub.find_cached_file(cached_name, FILENAME):
                yield hub.resolve_model_file(cached_name, FILENAME)
    yield hub.resolve_model_file(name, FILENAME)


def _load_weights(path: str | Path, prefix: str) -> dict[str, Tensor]:
    return {prefix + key: weight for key, weight in safetensors.torch.load_file(path).items()}


def _is_equal(actual: Tensor, expected: Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.equal(actual.cpu(), expected)


def _compute_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights.values():
        digest.update(weight.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
