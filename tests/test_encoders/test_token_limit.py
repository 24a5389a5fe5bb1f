"""Names past a text encoder's token limit."""

import pytest
import torch

from mmrahp.encoders.clip import CLIP
from mmrahp.encoders.owlvit import OwlViT
from mmrahp.prompts import EmbeddedPromptBank
from mmrahp.prompts.encoding import encode_bank
from mmrahp.utils.errors import InputError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path))


@pytest.fixture
def clip():
    """CLIP's real tokenizer, with a constant text tower."""
    clip = CLIP(torch.device('cpu'))
    clip.text_tower = lambda tokens: torch.ones(len(tokens), 1)
    return clip


def test_owlvit_reads_16_tokens_and_rejects_17():
    detector = OwlViT('google/owlvit-base-patch32', 'float32', torch.device('cpu'))
    prefix = 'a photo of a ' + 'big ' * 9
    cat, dog = detector.encode_text([f'{prefix}cat', f'{prefix}dog'])
    assert cat @ dog < 0.99
    with pytest.raises(InputError, match="cat tail' has 17 tokens.*OWL-ViT's token limit is 16"):
        detector.encode_text([f'{prefix}cat tail'])


def test_clip_reads_77_tokens_and_rejects_78_even_if_cached_truncated(clip, caplog):
    assert clip.encode_text(['x ' * 75]).shape == (1, 1) and not caplog.text
    clip.encode_text(['x ' * 76], truncate=True)
    assert 'truncating 1 descriptions' in caplog.text
    with pytest.raises(InputError, match="78 tokens, and CLIP's token limit is 77"):
        clip.encode_text(['x ' * 76])


def test_clip_rejects_a_text_that_contains_its_end_token(clip):
    with pytest.raises(InputError, match='end-of-text'):
        clip.encode_text(['on <end_of_text> top'])


def test_bank_rejects_a_predicate_past_the_token_limit(clip):
    with pytest.raises(InputError, match='token limit'):
        encode_bank(EmbeddedPromptBank({'person': []}), ['鬱' * 40], clip)


def test_bank_truncates_a_long_description_with_a_warning(clip, monkeypatch, caplog):
    bank = EmbeddedPromptBank({'person': []})
    monkeypatch.setattr(bank, 'descriptions', lambda *_: ('very ' * 100,))
    assert len(encode_bank(bank, ['on'], clip).regions) == 1
    assert "CLIP's token limit is 77" in caplog.text
