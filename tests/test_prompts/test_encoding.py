from unittest.mock import Mock

import pytest
import torch

from mmrahp.encoders.base import build_encoder
from mmrahp.prompts import EmbeddedPromptBank, encoding
from mmrahp.prompts.encoding import encode_bank, get_super_entity_indices
from mmrahp.prompts.super_entities import assign_super_entities
from mmrahp.utils.errors import InputError

SUPER_ENTITY_MAP = {'person': ['man'], 'animal': ['horse']}


def encode_text(text):
    return build_encoder().encode_text([text])[0]


def test_encode_bank_embeddings_are_indexed_by_triplet():
    bank = EmbeddedPromptBank(SUPER_ENTITY_MAP, fill_names=True)
    encoded = encode_bank(bank, ['juggling', 'riding', 'rides'], build_encoder())
    assert encoded.entity.shape == (3, 4, 512) and encoded.region_index.shape == (3, 4, 7)
    torch.testing.assert_close(
        encoded.entity[1, 1], encode_text('A photo of a person riding an animal')
    )
    row = encoded.region_index[1, 2, 0]
    assert encoded.region_texts[row] == 'the animal astride the top of the person'
    prompt = f'A region that reflects {encoded.region_texts[row]}'
    torch.testing.assert_close(encoded.regions[row], encode_text(prompt))
    assert (encoded.region_index[0] == -1).all()
    assert len(encoded.regions) == 4 * 7  # The two inflections share theirs.

    subset = encode_bank(bank, ['riding'], build_encoder(), super_pairs=[2, 1])
    assert torch.equal(subset.entity[0], encoded.entity[1, [2, 1]])
    assert torch.equal(
        subset.regions[subset.region_index], encoded.regions[encoded.region_index[1:2, [2, 1]]]
    )


def test_encode_bank_shared_descriptions_are_stored_once_in_half_precision(monkeypatch):
    monkeypatch.setattr(encoding, 'HALF_PRECISION_MIN_COUNT', 7)
    encoded = encode_bank(EmbeddedPromptBank(SUPER_ENTITY_MAP), ['riding'], build_encoder())
    assert encoded.region_index.tolist() == [[list(range(7))]]
    assert (encoded.regions.dtype, encoded.entity.dtype) == (torch.float16, torch.float32)


def test_encode_bank_predicate_without_descriptions_has_only_padding():
    encoded = encode_bank(EmbeddedPromptBank(SUPER_ENTITY_MAP), ['juggling'], build_encoder())
    assert encoded.regions.shape == (0, 512) and encoded.region_index.tolist() == [[[-1]]]


def test_encode_bank_too_many_triplets_is_rejected_before_encoding():
    with pytest.raises(InputError, match='more than 1,200,000 triplets'):
        encode_bank(EmbeddedPromptBank('oiv6'), [str(n) for n in range(500)], encoder=None)


def test_assign_super_entities_repeated_call_encodes_only_unlisted_names(monkeypatch):
    encoder, super_entity_map = build_encoder(), {'fruit': ['apple'], 'vehicle': ['car']}
    assert assign_super_entities(['pear'], super_entity_map, encoder) == {'pear': 'fruit'}
    spy = Mock(wraps=encoder.encode_text)
    monkeypatch.setattr(encoder, 'encode_text', spy)
    actual = assign_super_entities(['Apple', 'bus', 'pear'], super_entity_map, encoder)
    assert actual == {'Apple': 'fruit', 'bus': 'vehicle', 'pear': 'fruit'}
    spy.assert_called_once_with(['a photo of a bus', 'a photo of a pear'])
    super_entity_map['vehicle'].append('pear')
    assert assign_super_entities(['pear'], super_entity_map, encoder) == {'pear': 'vehicle'}


def test_get_super_entity_indices_unlisted_names_follow_neighbors():
    bank = EmbeddedPromptBank('coarse')
    expected = {
        'Traffic_Light': 'object', 'place': 'place', 'firefighter': 'person', 'kittens': 'animal',
        'pickup truck': 'vehicle', 'hoodie': 'clothing', 'teapot': 'object', 'meadow': 'place',
    }  # fmt: skip
    indices = get_super_entity_indices(bank, list(expected), build_encoder())
    assert [bank.super_entities[index] for index in indices] == list(expected.values())
    unmapped = EmbeddedPromptBank({'fruit': [], 'vehicle': []})
    assert get_super_entity_indices(unmapped, ['truck', 'banana'], build_encoder()) == [1, 0]
