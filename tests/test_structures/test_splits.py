import json

import pytest

from mmrahp import InputError
from mmrahp.structures.splits import (
    OBJECT_SPLITS,
    PREDICATE_SPLITS,
    apply_split,
    describe_split,
    get_substitute_classes,
)
from mmrahp.structures.vocabulary import Vocabulary


@pytest.fixture
def ovsgtr_splits(shared_data):
    return json.loads((shared_data / 'formats/vg150/ovsgtr_splits.json').read_text())


def test_apply_split_with_vg150_splits_matches_reference(ovsgtr_splits, caplog):
    vocabulary = Vocabulary(
        ovsgtr_splits['VG150_OBJ_CATEGORIES'][1:], ovsgtr_splits['VG150_PREDICATES'][1:]
    )
    rare = apply_split(vocabulary, 'vg150-rare')
    ids = [vocabulary.predicate_ids[name] + 1 for name in rare.novel_predicates]
    assert ids == [2, 4, 5, 14, 15, 18, 24, 26, 28, 32, 34, 36, 39, 44, 45]

    split = apply_split(vocabulary, 'VG150_OvSGTR', 'vg150-ovsgtr')
    assert set(split.novel_predicates) == set(ovsgtr_splits['VG150_NOVEL_PREDICATE'])
    base = {split.objects[index] for index in split.base_object_ids}
    assert base == set(ovsgtr_splits['VG150_BASE_OBJ_CATEGORIES'][1:])
    assert get_substitute_classes('vg150-ovsgtr') == ovsgtr_splits['VG150_NOVEL2BASE']
    assert describe_split(split) == (
        'vg150-ovsgtr (35 base / 15 novel predicates), vg150-ovsgtr (105 base / 45 novel objects)'
    )
    assert not caplog.records


def test_apply_split_with_oiv6_and_vrd_splits_matches_reference(shared_data):
    names = json.loads((shared_data / 'formats/oiv6/categories_dict.json').read_text())
    split = apply_split(Vocabulary(names['obj'], names['rel']), 'oiv6')
    assert ','.join(split.predicates[index] for index in split.base_predicate_ids) == (
        'at,holds,wears,holding hands,on,highfive,contain,handshake,talk on phone'
    )
    vrd = Vocabulary([], json.loads((shared_data / 'vrd/predicates.json').read_text()))
    assert apply_split(vrd, 'vrd') == apply_split(vrd, shared_data / 'vrd/novel_predicates.json')


def test_apply_split_with_unknown_names_warns_once(caplog):
    split = apply_split(Vocabulary(['a'], ['on', 'next to']), 'fly, Next_To, swim')
    assert split.novel_predicates == ('next to',)
    assert describe_split(split) == '1 base / 1 novel predicates'
    assert caplog.messages == ['The vocabulary lacks these novel predicates: fly, swim']


@pytest.mark.parametrize('split', ['vg150-rar', 'oiv6', ['fly']])
def test_apply_split_without_matching_name_raises(split):
    with pytest.raises(InputError, match='none of the novel predicates.*vg150-rare'):
        apply_split(Vocabulary(['a'], ['on']), split)


def test_apply_split_with_strict_rejects_unknown_custom_names_only():
    vocabulary = Vocabulary(['a'], ['on', 'holding', 'standing on'])
    with pytest.raises(InputError, match="lists 'standingon', .* did you mean 'standing on'"):
        apply_split(vocabulary, 'standingon,holding', strict=True)
    actual = apply_split(vocabulary, 'vg150-recode', strict=True)
    assert actual.novel_predicates == ('holding', 'standing on')


@pytest.mark.parametrize(
    ('name', 'novel_count'),
    [('vg150-rare', 15), ('vg150-ovsgtr', 15), ('vg150-recode', 24), ('oiv6', 21), ('vrd', 21)],
)
def test_describe_split_with_builtin_split_reports_name_and_counts(name, novel_count):
    split = apply_split(Vocabulary([], ['base predicate', *PREDICATE_SPLITS[name]]), name.upper())
    assert split.base_predicate_ids == [0]
    assert describe_split(split) == f'{name} (1 base / {novel_count} novel predicates)'


def test_get_substitute_classes_with_ovsgtr_split_maps_novel_to_base_classes():
    substitutes = get_substitute_classes('VG150_OvSGTR')
    assert (len(substitutes), sum(map(bool, substitutes.values()))) == (45, 30)
    assert substitutes['bike'] == ['vehicle', 'motorcycle']
    assert set(OBJECT_SPLITS['vg150-ovsgtr']).isdisjoint(sum(substitutes.values(), []))
    assert get_substitute_classes(['bike']) == {}
