"""Encoding prompts with an empty cache, compared with open_clip's ``encode_text``, in float32.

Both times include tokenization and exclude loading the weights. Ours includes writing the cache.
"""

import os
import tempfile
from typing import Any
from unittest import mock

import torch
from benchmarks.harness import Row, time_in_turn

from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.precision import get_default_device
from mmrahp.engine.converters.vg150 import PREDICATES
from mmrahp.prompts import EmbeddedPromptBank

# The baseline takes about a second for 20 texts.
MAX_TEXTS = 300


def run() -> list[Row]:
    clip: Any = build_encoder(dict(type='CLIP'), get_default_device())
    clip.stock_text_tower(tokens := clip.tokenizer(['warm up']))
    clip.text_tower(tokens)
    rows = []
    for super_entities in ('coarse', 'vg30'):
        bank = EmbeddedPromptBank(super_entities)
        names = bank.super_entities
        prompts = [bank.format_entity_prompt(s, 'sitting on', o) for s in names for o in names]
        rows.append(_time_encoding(clip, prompts[:MAX_TEXTS], 'entity-aware prompts'))
    for predicates in (['sitting on'], PREDICATES):
        texts = [text for name in predicates for text in bank.descriptions('', name, '')]
        prompts = [bank.format_region_prompt(text) for text in dict.fromkeys(texts)]
        rows.append(_time_encoding(clip, prompts[:MAX_TEXTS], 'region descriptions'))
    return rows


def _time_encoding(clip: Any, texts: list[str], text_type: str) -> Row:
    features: dict[str, torch.Tensor] = {}

    def encode_texts() -> None:
        with (
            tempfile.TemporaryDirectory() as cache_directory,
            mock.patch.dict(os.environ, MMRAHP_CACHE=cache_directory),
        ):
            features['actual'] = clip.encode_text(texts)

    def run_baseline() -> None:
        features['expected'] = clip.stock_text_tower(clip.tokenizer(texts)).cpu()

    rounds = 3 if len(texts) < 50 else 1
    seconds, baseline = time_in_turn(encode_texts, run_baseline, rounds=rounds, warm_up=False)
    check = f'features within {(features["actual"] - features["expected"]).abs().max():.0e}'
    workload = f'encode {len(texts)} {text_type}'
    return Row(workload, seconds, "open_clip's `encode_text`", baseline, check)
