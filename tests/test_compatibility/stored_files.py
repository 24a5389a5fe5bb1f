"""Writes version-1 files without mmrahp's writers, so that a format change cannot affect them.

``data/checkpoints/NAME.txt`` is a checkpoint of release 0.1.0 as a Python literal, which unlike
JSON preserves tuples. It stores shapes in place of weights, and ``generate_weight`` fills them in.
"""

import ast
import math
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import BertConfig, BertModel

DATA_DIRECTORY = Path(__file__).parent / 'data'
WORKSPACE_PLACEHOLDER = '<workspace>'
#: Factors by key pattern. At 1, DETR's queries coincide and OvSGTR's native scores saturate.
GAINS = {r'cross_attn\.attn\.in_proj_weight': 3, r'relation_head\.mlp\.3\.weight': 0.1}


def generate_noise(key, shape):
    """Return standard normal values seeded by ``key``. NumPy freezes ``RandomState``'s stream."""
    values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    return torch.tensor(values, dtype=torch.float32)


def generate_weight(key, shape):
    """Return a weight that depends on ``key`` and ``shape`` only, and keeps unit activations."""
    noise = generate_noise(key, shape)
    if 'embedding' in key and len(shape) == 2:
        return noise
    if len(shape) > 1:
        gain = math.prod(value for pattern, value in GAINS.items() if re.search(pattern, key))
        return gain * noise / math.sqrt(math.prod(shape[1:]))
    if key == 'classifier.log_scale':
        return 3 + 0.1 * noise
    if key.endswith(('weight', 'running_var', '.scale')):
        return 1 + 0.1 * noise
    if key.endswith('counts'):
        return (100 * noise.square()).round()
    return 0.1 * noise


def write_workspace(directory):
    """Copy the stored files to ``directory``, and add the image and a tiny BERT."""
    shutil.copytree(DATA_DIRECTORY / 'files', directory, dirs_exist_ok=True)
    with get_sample_data('grace_hopper.jpg') as file:
        Image.open(file).save(directory / 'portrait.png')
    bert = BertModel(
        BertConfig(
            vocab_size=len((directory / 'bert' / 'vocab.txt').read_text().splitlines()),
            hidden_size=32,
            intermediate_size=32,
            num_attention_heads=1,
            num_hidden_layers=1,
        )
    )
    bert.load_state_dict({k: generate_weight(k, w.shape) for k, w in bert.state_dict().items()})
    bert.save_pretrained(directory / 'bert')
    return directory


def write_checkpoint(name, workspace):
    """Write the stored checkpoint ``name`` to ``workspace``, and return its path."""
    text = (DATA_DIRECTORY / 'checkpoints' / f'{name}.txt').read_text()
    checkpoint = ast.literal_eval(text.replace(WORKSPACE_PLACEHOLDER, str(workspace)))
    weights = checkpoint['state_dict']
    for key, entry in weights.items():
        # A tuple is a shape. Integer buffers are stored by value.
        is_shape = isinstance(entry, tuple)
        weights[key] = generate_weight(key, entry) if is_shape else torch.tensor(entry)
    if 'optimizer' in checkpoint:
        checkpoint['optimizer']['base_param_settings']['params'] = torch.zeros(1)
        states = checkpoint['optimizer']['state']
        for index, key in states.items():
            # Moments this large dominate the gradients: each parameter's next update is
            # determined by its own state, so a permuted state changes the predictions.
            states[index] = dict(
                step=torch.tensor(float(checkpoint['meta']['iter'])),
                exp_avg=1e9 * generate_noise(f'exp_avg.{key}', weights[key].shape),
                exp_avg_sq=torch.full_like(weights[key], 1e12),
            )
    path = workspace / f'{name}.pth'
    torch.save(checkpoint, path)
    return path
