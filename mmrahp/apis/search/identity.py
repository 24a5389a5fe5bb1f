"""Identifying the model of an index, since features from another model would give wrong scores."""

import hashlib
import json
from typing import Any

import safetensors.torch

from mmrahp.apis.search.storage import IncompatibleIndexError, IndexStore


def compute_model_checksum(model: Any) -> str:
    """Hash what determines the stored values: weights, frozen networks and default names."""
    detector = model.detector
    settings = [
        model.encoder.name,
        detector.name,
        detector.grid,
        detector.reference_objects,
        model.default_objects,
        model.default_predicates,
    ]
    digest = hashlib.sha256(json.dumps(settings).encode())
    weights = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    digest.update(safetensors.torch.save(weights))
    return digest.hexdigest()


def check_model(store: IndexStore, model_checksum: str) -> None:
    name, expected = store.metadata['model'], store.metadata['model_checksum']
    if model_checksum != expected:
        raise IncompatibleIndexError(
            f'{store.path}: was built with another model ({name!r:.200}, checksum {expected!s:.8}, '
            f'not {model_checksum:.8})'
        )
