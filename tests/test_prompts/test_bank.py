import json
import subprocess
import sys

import pytest

from mmrahp.prompts import EmbeddedPromptBank, stem_predicate
from mmrahp.prompts.super_entities import DATA_DIR, read_super_entity_map
from mmrahp.prompts.templates import Templates, add_article
from mmrahp.registry import PROMPT_BANKS
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json

INFLECTIONS = [
    ['ride', 'Riding', 'rides', 'rode', 'is riding'],
    ['sit on', 'sitting_on', 'sat on', 'sits  on'],
    ['sit in'],
    ['has', 'have', 'having'],
    ['carry', 'carries', 'carried', 'carrying'],
    ['lie on', 'lying on', 'lies on'],
    ['in front of', 'in the front of'],
    ['tape to', 'taping to'],
    ['tap to', 'tapping to'],
    ['cover', 'covering'],
    ['covered in'],
    ['the'],
    ['a'],
]


def test_stem_predicate_only_inflections_share_key():
    keys = [{stem_predicate(name) for name in forms} for forms in INFLECTIONS]
    assert all(len(group) == 1 for group in keys)
    assert len(set.union(*keys)) == len(INFLECTIONS)


def test_prompts_package_import_skips_heavy_dependencies():
    code = (
        'import sys, mmrahp.prompts; sys.exit(bool({"torch", "nltk", "openai"} & {*sys.modules}))'
    )
    assert subprocess.run([sys.executable, '-c', code]).returncode == 0


def test_templates_defaults_match_paper():
    bank = PROMPT_BANKS.build(dict(type='EmbeddedPromptBank', super_entities='vg30'))
    prompt = bank.format_entity_prompt('male', 'sit_on', 'urban feature')
    assert prompt == 'A photo of a male sit on an urban feature'
    assert bank.format_region_prompt('hands on reins') == 'A region that reflects hands on reins'
    assert add_article('utensil') == 'a utensil'


@pytest.mark.parametrize('region', ['none', '{description.upper}', '{description:>9}', '{', 3])
def test_templates_invalid_field_is_rejected(region):
    with pytest.raises(InputError, match='must have exactly these fields'):
        Templates(region=region)


def test_embedded_bank_natural_phrases_unifies_inflections():
    bank = EmbeddedPromptBank('coarse', natural_phrases=True)
    prompts = {bank.format_entity_prompt('person', name, 'animal') for name in INFLECTIONS[0]}
    assert prompts == {'A photo of a person riding an animal'}
    assert 'person juggles an' in bank.format_entity_prompt('person', 'juggles', 'object')


def test_embedded_bank_fill_names_substitutes_super_entities():
    shared, filled = EmbeddedPromptBank('coarse'), EmbeddedPromptBank('coarse', fill_names=True)
    assert shared.descriptions('person', 'sit on', 'place')[0] == (
        "the subject's hips resting on the object"
    )
    # 'object' is a super entity here as well as a placeholder.
    assert filled.descriptions('object', 'sit on', 'animal')[0] == (
        "the object's hips resting on the animal"
    )
    assert filled.descriptions('person', 'juggling', 'object') == ()


def test_embedded_descriptions_mention_both_roles_and_have_unique_stems():
    content = read_json(DATA_DIR / 'descriptions.json')
    phrases = [*content['descriptions'], *content['aliases']]
    assert len({stem_predicate(phrase) for phrase in phrases}) == len(phrases)
    for texts in content['descriptions'].values():
        assert len(set(texts)) == 7
        assert all('subject' in text and 'object' in text for text in texts)


def test_builtin_data_benchmark_vocabularies_are_covered(shared_data):
    vg = read_json(shared_data / 'formats/vg150/VG-SGG-dicts-with-attri.json')
    oiv6 = read_json(shared_data / 'formats/oiv6/categories_dict.json')
    vrd = {name: read_json(shared_data / f'vrd/{name}.json') for name in ('objects', 'predicates')}
    bank = EmbeddedPromptBank()
    predicates = [*vg['predicate_to_idx'], *oiv6['rel'], *vrd['predicates']]
    assert [name for name in predicates if not bank.descriptions('', name, '')] == []
    common_names = {*vg['label_to_idx'], *vrd['objects']}
    for name, objects in (
        ('vg30', common_names),
        ('coarse', common_names),
        ('oiv6', set(oiv6['obj'])),
    ):
        assert objects <= {
            member for members in read_super_entity_map(name).values() for member in members
        }
    for name, file in (('vg30', 'vg'), ('oiv6', 'oiv6')):
        reference = read_json(shared_data / f'formats/rahp/{file}_super_entities.json')
        assert list(read_super_entity_map(name)) == reference['super_entities']


def test_read_super_entity_map_modified_result_does_not_affect_later_calls():
    read_super_entity_map('coarse')['animal'].clear()
    assert 'dog' in read_super_entity_map('coarse')['animal']


PETS = {'pets': ['cat', 'dog'], 'table': ['desk']}
FLAT = {'cat': 'pets', 'dog': ' Pets', 'desk': 'table'}


@pytest.mark.parametrize(
    ('content', 'expected'),
    [
        (PETS, PETS),
        (FLAT, PETS),
        ({'metadata': {}, 'cluster_to_superclass': {}, 'entity_to_superclass': FLAT}, PETS),
        ({'ent_cate': ['cat'], 'super_ent_cate': ['pets', 'table']}, {'pets': [], 'table': []}),
    ],
)
def test_read_super_entity_map_each_layout_is_parsed(tmp_path, content, expected):
    (path := tmp_path / 'groups.json').write_text(json.dumps(content), encoding='utf-8-sig')
    assert read_super_entity_map(path) == expected


@pytest.mark.parametrize(
    ('content', 'cause'),
    [
        ({'pets': ['cat'], 'wild': ['Cat']}, "'Cat' is in both 'pets' and 'wild'"),
        ({'pets': ['cat'], 'dog': 'pets'}, 'expected super entities with their objects'),
        ({'pets': [1]}, 'must be text'),
        ({}, 'no super entities'),
        ({'cluster_entity_groups': {'1': ['cat']}}, 'numbered'),
        ([str(n) for n in range(300)], 'more than 256'),
    ],
)
def test_read_super_entity_map_invalid_file_names_file_and_cause(tmp_path, content, cause):
    (path := tmp_path / 'groups.json').write_text(json.dumps(content))
    with pytest.raises(InputError, match=f'groups.json.*{cause}'):
        read_super_entity_map(path)
