"""Write the SigLIP 2 text embeddings that a checkpoint's default vocabulary needs."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch

from mmrahp import SceneGraphInferencer
from mmrahp.encoders.precomputed import PRECOMPUTED_PATH
from mmrahp.prompts.neighbors import encode_names
from mmrahp.prompts.super_entities import read_super_entity_map
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.files import atomic_write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint', help="a checkpoint, or a builtin model's name")
    inferencer = SceneGraphInferencer(parser.parse_args().checkpoint, 'cpu')
    encoder = inferencer.model.encoder
    embeddings: dict[str, torch.Tensor] = {}
    encode_text = encoder.encode_text

    def record_texts(texts: Sequence[str], *args: Any, **kwargs: Any) -> torch.Tensor:
        result = encode_text(texts, *args, **kwargs)
        embeddings.update(zip(map(str.lower, texts), result))
        return result

    encoder.encode_text = record_texts
    with torch.no_grad():
        inferencer.model.compile_vocabulary(inferencer.vocabulary, 'predcls')
    # Any other object name is assigned to a super entity by comparison with these.
    for name, members in read_super_entity_map('coarse').items():
        encode_names([name, *members], encoder)
    # `mmrahp index` summarizes each image with these names too.
    encode_names(inferencer.model.detector.reference_objects, encoder)
    tensors = dict(embeddings=torch.stack(list(embeddings.values())).half())
    metadata = dict(model=encoder.name, texts=json.dumps(list(embeddings)))
    with atomic_write(PRECOMPUTED_PATH, 'wb') as file:
        file.write(safetensors.torch.save(tensors, metadata))
    print(f'Wrote {len(embeddings):,} embeddings to {PRECOMPUTED_PATH}')


if __name__ == '__main__':
    with exit_on_input_error('precompute_texts.py'):
        main()
