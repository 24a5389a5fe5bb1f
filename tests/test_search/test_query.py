import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmrahp import InputError
from mmrahp.apis.search import Query


@pytest.mark.parametrize(
    ('text', 'expected'),
    [
        ('person,riding,horse', ('person', 'riding', 'horse')),
        (' *,  next   to ,* ', (None, 'next to', None)),
        ('“A man”，\t', None),
        ('“A man”， riding; the horse\n', ('man', 'riding', 'horse')),
        ('person, ＊, antelope', ('person', None, 'antelope')),
        ('person, next to, person', ('person', 'next to', 'person')),
        (('black, white dog', 'on', 'names.txt'), ('black, white dog', 'on', 'names.txt')),
        ('person riding horse', None),
        ('person, , horse', None),
        ('person, riding, horse, beach', None),
        (('person', 'riding', 3), None),
        (None, None),
    ],
)
def test_parse_returns_names_or_raises(text, expected):
    if expected:
        assert Query.parse(text) == Query(*expected)
    else:
        with pytest.raises(InputError, match='SUBJECT, PREDICATE, OBJECT'):
            Query.parse(text)


@pytest.mark.parametrize(
    ('text', 'cause'),
    [('person, rid*, horse', 'whole name'), (f'{"x" * 201}, on, *', '200 characters')],
)
def test_parse_invalid_name_raises(text, cause):
    with pytest.raises(InputError, match=cause):
        Query.parse(text)


@given(st.lists(st.none() | st.text('bcdé', min_size=1), min_size=3, max_size=3))
def test_parse_inverts_str(names):
    assert Query.parse(str(Query(*names))) == Query(*names)
