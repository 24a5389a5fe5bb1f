"""Text embeddings that ship with the package, for the default vocabulary of a builtin model.

SigLIP 2 takes 0.2 s for a text on one core, so a first prediction would otherwise take minutes.
tools/precompute_texts.py writes the file.
"""

import json
from functools import cache
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

PRECOMPUTED_PATH = Path(__file__).parent / 'data' / 'siglip2_texts.safetensors'


@cache
def read_precomputed_texts(model_name: str) -> dict[str, Tensor]:
    """Return each text's embedding [d] from the model ``model_name``; none for another model."""
    with safe_open(PRECOMPUTED_PATH, 'pt') as file:
        metadata = file.metadata()
        if metadata['model'] != model_name:
            return {}
        return dict(zip(json.loads(metadata['texts']), file.get_tensor('embeddings').float()))
