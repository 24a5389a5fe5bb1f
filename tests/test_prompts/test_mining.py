import json

import pytest

from mmrahp.prompts.mining import build_region_requests, parse_descriptions

TRIPLET = ('person', 'riding', 'vehicle')


@pytest.mark.parametrize(
    'response',
    [
        '{"subject_parts": [], "region_descriptions": ["feet on pedals.", "feet on pedals", "x"]}',
        'Here:\n```json\n{"Region Descriptions": [" feet  on pedals", ""]}\n```',
        'Subject Part: [feet]\nRegion Descriptions:\n["feet on pedals"]',
    ],
)
def test_parse_descriptions_valid_response_is_normalized(response):
    assert parse_descriptions(TRIPLET, response) == ['feet on pedals']


@pytest.mark.parametrize(
    'response',
    [
        'I cannot help with that.',
        '{"region_descriptions": []}',
        '{"region_descriptions": "feet on pedals"}',
        '{"region_descriptions": [{"text": "feet on pedals"}]}',
        '{"region_descriptions": ["feet on pedals", "hands on',
        json.dumps({'region_descriptions': ['word ' * 60]}),
        json.dumps({'region_descriptions': ['lone \ud800 surrogate']}),
    ],
)
def test_parse_descriptions_invalid_response_is_rejected(response):
    with pytest.raises(ValueError, match='the response'):
        parse_descriptions(TRIPLET, response)


def test_parse_descriptions_copied_example_is_valid_only_for_its_triplet():
    messages = build_region_requests([TRIPLET])[TRIPLET].messages
    assert [m['role'] for m in messages] == ['system', *['user', 'assistant'] * 2, 'user']
    example = messages[-2]['content']
    with pytest.raises(ValueError, match='copies a worked example'):
        parse_descriptions(TRIPLET, example)
    assert len(parse_descriptions(('lamp', 'hangs from', 'ceiling'), example)) == 6
