"""Nearest-neighbor classification of class names in an encoder's text space."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.base import VisionLanguageEncoder

NEIGHBOR_COUNT = 5
TEMPERATURE = 0.05


def encode_names(names: Sequence[str], encoder: VisionLanguageEncoder) -> Tensor:
    """Return the unit embeddings [n, d] of class names."""
    return encoder.encode_text([f'a photo of a {name.replace("_", " ")}' for name in names])


def classify_by_neighbors(
    names: Sequence[str], labels: Mapping[str, str], encoder: VisionLanguageEncoder
) -> list[str]:
    """Label each name by a similarity-weighted vote of its nearest keys of ``labels``."""
    references, mean = _encode_references(tuple(labels), encoder)
    similarities = F.normalize(encode_names(names, encoder) - mean, dim=1) @ references.T
    top_similarities, neighbors = similarities.topk(min(NEIGHBOR_COUNT, len(labels)), dim=1)
    label_ids = {label: index for index, label in enumerate(dict.fromkeys(labels.values()))}
    neighbor_labels = torch.tensor([label_ids[label] for label in labels.values()])[neighbors]
    weights = (top_similarities / TEMPERATURE).softmax(dim=1)
    votes = torch.zeros(len(names), len(label_ids)).scatter_add_(1, neighbor_labels, weights)
    choices = list(label_ids)
    return [choices[index] for index in votes.argmax(dim=1).tolist()]


@lru_cache(maxsize=8)
def _encode_references(
    names: tuple[str, ...], encoder: VisionLanguageEncoder
) -> tuple[Tensor, Tensor]:
    """Return the centered unit embeddings [n, d] and the mean [d] that was subtracted."""
    embeddings = encode_names(names, encoder)
    # Text embeddings share one dominant direction, which makes generic names similar to all.
    mean = embeddings.mean(dim=0)
    return F.normalize(embeddings - mean, dim=1), mean
