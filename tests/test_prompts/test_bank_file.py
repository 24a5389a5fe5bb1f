import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmrahp.prompts import FilePromptBank
from mmrahp.prompts.bank_file import BankContent
from mmrahp.prompts.reference_prompts import import_reference_prompts
from mmrahp.prompts.templates import Templates
from mmrahp.registry import PROMPT_BANKS
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, write_json

SUPER_ENTITY_MAP = {'person': ['man'], 'wild_animal': ['zebra']}
DESCRIPTIONS = {
    ('person', 'wearing', 'wild_animal'): ['fur on shoulders', 'a {pelt}'],
    ('person', 'wears', 'wild_animal'): ['a fur hat'],
    ('person', 'feeding', 'wild_animal'): ['hand at mouth'],
}


@pytest.fixture
def path(tmp_path):
    templates = Templates(region='Close up: {description}')
    content = BankContent(
        SUPER_ENTITY_MAP,
        ['wearing', 'wears', 'feeding'],
        DESCRIPTIONS,
        {'model': 'tiny'},
        templates,
    )
    content.write(tmp_path / 'bank.json')
    return tmp_path / 'bank.json'


def test_file_bank_round_trip_keeps_content(path):
    bank = PROMPT_BANKS.build(dict(type='FilePromptBank', path=str(path)))
    assert {triplet: list(bank.descriptions(*triplet)) for triplet in DESCRIPTIONS} == DESCRIPTIONS
    assert (bank.groups, bank.objects, bank.llm) == (
        SUPER_ENTITY_MAP,
        ['man', 'zebra'],
        {'model': 'tiny'},
    )
    assert bank.format_region_prompt('a {pelt}') == 'Close up: a {pelt}'
    assert bank.descriptions('Person', 'FEEDS', 'wild animal') == ('hand at mouth',)


def test_file_bank_missing_triplet_is_empty_unless_strict(path, caplog):
    bank = FilePromptBank(path)
    assert bank.descriptions('wild_animal', 'feeding', 'person') == ()
    assert bank.descriptions('person', 'on', 'person') == bank.descriptions('a', 'on', 'b') == ()
    assert caplog.text.count('no region descriptions for') == 1
    with pytest.raises(InputError, match=r'lacks \(person, feeding, person\)'):
        FilePromptBank(path, strict=True).descriptions('person', 'feeding', 'person')


@pytest.mark.parametrize(
    ('change', 'cause'),
    [
        ({'version': 2}, 'version 2'),
        ({'format': None}, 'prompts import'),
        ({'templates': {'other': ''}}, 'templates may contain only'),
        ({'templates': {'entity': '{subject.__class__}'}}, 'exactly these fields'),
        ({'descriptions': {'on': {'person': {'robot': []}}}}, "'robot' is not among"),
        ({'descriptions': {'on': {'person': {'person': 'text'}}}}, 'expected a list'),
        ({'descriptions': {'on': {'person': {'person': ['\x1b[2J']}}}}, 'control'),
        ({'descriptions': {'on': ['text']}}, 'expected {predicate'),
        ({'descriptions': {'on': {'person': {'person': list(map(str, range(65)))}}}}, 'than 64'),
    ],
)
def test_file_bank_invalid_content_names_file_and_cause(path, change, cause):
    write_json(path, read_json(path) | change)
    with pytest.raises(InputError, match=f'bank.json.*{cause}'):
        FilePromptBank(path)


JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(['', 'person', 'on', 'a_on_b']),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(['', 'person', 'on', 'a_on_b', 'entity']), inner, max_size=3
        )
    ),
)


@given(st.sampled_from(['descriptions', 'super_entities', 'templates']), JSON)
def test_bank_readers_arbitrary_json_raises_only_one_line_errors(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / 'any.json'
    BankContent(SUPER_ENTITY_MAP, ['on'], {}, {}).write(path)
    for content, read in (
        (read_json(path) | {key: value}, FilePromptBank),
        (value, lambda path: import_reference_prompts(path, None, '')),
    ):
        write_json(path, content)
        try:
            read(path)
        except InputError as error:
            assert '\n' not in str(error)


KEY, TEXTS = 'female_sitting on_seating furniture', ['Her back leans back.', "The seat's edge."]
RESPONSE = f'Subject Part : [“back”]\nRegion Rescriptions :\n[“{TEXTS[0]}”,\n“{TEXTS[1]}”]'
LOG = [{'triplet': KEY, 'rel_text': RESPONSE}, {'triplet': KEY, 'rel_text': 'Sorry.'}]


@pytest.mark.parametrize(
    'text',
    [
        json.dumps({KEY: TEXTS, 'pets_under_table': []}),
        json.dumps({KEY: RESPONSE}),
        json.dumps({KEY: f'**Region Descriptions:**\n1. {TEXTS[0]}\n- {TEXTS[1]}'}),
        '\r\n\r\n'.join(map(json.dumps, LOG)),
    ],
    ids=['lists', 'responses', 'bullets', 'log'],
)
def test_import_reference_prompts_each_layout_is_converted(tmp_path, text):
    (source := tmp_path / 'reference.json').write_text(text)
    import_reference_prompts(source, None, 'gpt').write(tmp_path / 'bank.json')
    bank = FilePromptBank(tmp_path / 'bank.json')
    assert list(bank.descriptions(*KEY.split('_'))) == TEXTS
    assert len(bank.super_entities) == 30 and 'woman' in bank.groups['female']
    assert bank.llm == {'model': 'gpt', 'imported_from': 'reference.json'}


def test_import_reference_prompts_misspellings_are_corrected(tmp_path, shared_data):
    aliases = read_json(shared_data / 'formats/rahp/oiv6_super_entities.json')['release_aliases']
    write_json(
        source := tmp_path / 'reference.json', {f'{name}_on_toy': ['a b'] for name in aliases}
    )
    bank = import_reference_prompts(source, None, 'gpt')
    assert [subject for subject, _, _ in bank.descriptions] == list(aliases.values())
    assert len(bank.groups) == 53


def test_import_reference_prompts_entity_map_is_used(tmp_path, caplog):
    write_json(source := tmp_path / 'reference.json', {'pets_on_kitchentool': ['paws on a pan']})
    write_json(entities := tmp_path / 'map.json', {'entity_to_superclass': {'pan': 'kitchentool'}})
    assert import_reference_prompts(source, str(entities), '').groups == {
        'kitchen tool': ['pan'],
        'pets': [],
    }
    assert "get no objects: ['pets']" in caplog.text


@pytest.mark.parametrize(
    ('text', 'cause'),
    [
        ('{"a_b": ["x"]}', 'two underscores'),
        ('{"a_b_c": "no heading"}', 'no region descriptions'),
        ('{"triplet": "a_b_c", "rel_text": ""}\n{"triplet"', 'line 2'),
    ],
)
def test_import_reference_prompts_invalid_file_names_file_and_cause(tmp_path, text, cause):
    (source := tmp_path / 'reference.json').write_text(text)
    with pytest.raises(InputError, match=f'reference.json.*{cause}'):
        import_reference_prompts(source, None, '')
