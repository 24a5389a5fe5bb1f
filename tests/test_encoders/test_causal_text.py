import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmrahp.encoders import causal_text
from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.causal_text import CausalTextEncoder, build_trees

CONTEXT, END = 12, 9
TEXT = {'context_length': CONTEXT, 'vocab_size': END + 1, 'width': 32, 'heads': 2, 'layers': 2}
VISION = {'image_size': 8, 'patch_size': 8, 'width': 64, 'layers': 1}
# Few words, so that prefixes and whole texts repeat. 0 is both a word and the padding.
SEQUENCES = st.lists(st.lists(st.integers(0, 2), max_size=CONTEXT - 1), min_size=1, max_size=30)


@given(sequences=SEQUENCES, capacity=st.integers(1, 40), quick_gelu=st.booleans())
def test_encoder_with_any_tree_capacity_matches_open_clip(sequences, capacity, quick_gelu):
    torch.manual_seed(0)
    model = open_clip.CLIP(8, VISION, TEXT, quick_gelu).eval()
    config = {'text_cfg': TEXT, 'quick_gelu': quick_gelu}
    tokens = torch.tensor([[*row, END] + [0] * (CONTEXT - 1 - len(row)) for row in sequences])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(causal_text, 'TREE_NODES', capacity)
        features = CausalTextEncoder(model.state_dict().get, config)(tokens)
    torch.testing.assert_close(features, model.encode_text(tokens, normalize=True))


@given(SEQUENCES)
def test_build_trees_on_sorted_texts_has_one_node_per_prefix(sequences):
    terminated = sorted([*row, END] for row in sequences)
    [tree] = build_trees(terminated, capacity=1000)
    assert len(tree.tokens) == len(
        {tuple(row[: n + 1]) for row in terminated for n in range(len(row))}
    )


def test_supports_accepts_only_the_original_text_tower():
    for name in ('ViT-B-32-quickgelu', 'ViT-B-16', 'ViT-L-14', 'RN50'):
        assert CausalTextEncoder.supports(open_clip.get_model_config(name))
    for name in ('ViT-B-16-SigLIP', 'coca_ViT-B-32', 'roberta-ViT-B-32', 'EVA02-B-16'):
        assert not CausalTextEncoder.supports(open_clip.get_model_config(name))


def test_encode_text_under_autocast_matches_open_clip(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))
    clip = build_encoder()
    texts = [f'A photo of a person riding {thing}' for thing in ('a horse', 'an animal', 'a bike')]
    texts += ['', 'Café, 猫 & 🙂!', 'early <end_of_text> end', 'very ' * 100, texts[0]]
    with torch.autocast('cpu', torch.bfloat16):
        features = clip.encode_text(texts, truncate=True)
    expected = clip.model.encode_text(clip.tokenizer(texts).to(clip.device), normalize=True)
    torch.testing.assert_close(features, expected.cpu(), atol=1e-5, rtol=0)
    assert 'truncating 2 descriptions' in caplog.text
