import json

import open_clip
import pytest
from mmrahp_hpt.cli import main
from mmrahp_hpt.language.knowledge import ClassSet, Description, Language
from mmrahp_hpt.language.sequences import SequenceFormat

from mmrahp.prompts.response_cache import get_response_cache_path, read_response_cache
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, write_json
from tests.test_prompts.chat_mock import ChatMock, get_last_message
from tests.test_prompts.local_llm import MODEL, serve_local_llm

TOKENIZER = open_clip.get_tokenizer('ViT-B-16-quickgelu')


def count_relations(graph, **options):
    """The nonzero counts of the lower triangle, as {(relation_type, row, column): count}."""
    counts = SequenceFormat(1, **options).build(TOKENIZER, ['red oak'], [graph]).counts[0].tril()
    return {tuple(index): int(counts[tuple(index)]) for index in counts.nonzero().tolist()}


def test_relation_counts_without_as_paper_use_first_occurrences():
    graph = Description(
        '',
        entities=('Oak', 'bark'),
        attributes=('red',),
        entity_relations=(('oak', 'BARK'), ('bark', 'oak'), ('bark', 'bark'), ('oak', 'unlisted')),
        attribute_relations=(('bark', 'red'), ('red', 'bark')),
    )
    # <start> X red oak . oak , bark . red .
    assert count_relations(graph) == {(0, 7, 3): 2, (0, 7, 7): 2, (1, 7, 2): 1}
    # <start> red oak X . oak , bark . red .
    assert count_relations(graph, as_paper=True) == {(0, 7, 5): 1, (0, 7, 7): 1, (1, 9, 7): 1}


def test_relation_counts_with_truncated_phrase_are_empty():
    graph = Description('', ('bark', 'tall ' * 80, 'root'), (), (('bark', 'root'),))
    assert count_relations(graph) == {}


def test_sequence_format_with_name_past_token_limit_raises():
    with pytest.raises(InputError, match='too long'):
        SequenceFormat(7).build(TOKENIZER, ['oak ' * 70], [Description('')])


def test_description_parse_with_irregular_graph_keeps_valid_entries():
    graph = {
        'entities': [' door\xa0', 747],
        'Attributes': None,
        'Entity-to-entity relationships': [
            dict(Entity1='door ', entity2='747', value='extra'),
            dict(entity1='door', entity2=['a', 'b']),
            dict(entity1='door'),
            'door of 747',
        ],
    }
    assert Description.parse('A', graph) == Description(
        'A', ('door', '747'), (), (('door', '747'),)
    )


def test_language_lookup_with_variant_spelling_prefers_exact_match(tmp_path, write_language):
    write_language(tmp_path, 'pets', ['Sea Lion', 'cardigan', 'Cardigan'])
    described = ClassSet(['cardigan', 'sea_lion', 'Cardigan'], language=tmp_path).get_descriptions(
        2
    )
    expected = ['A cardigan, view 1.', 'A Sea Lion, view 1.', 'A Cardigan, view 1.']
    assert [descriptions[1].text for descriptions in described] == expected


@pytest.mark.parametrize(
    ('texts', 'graphs', 'cause'),
    [
        ({'dog': ['a']}, {'dog': [{'Entities': []}]}, "no language data for 1 .* 'cat'"),
        ({'cat': ['a']}, {}, 'no language data'),
        ({'cat': []}, {'cat': []}, "'cat': needs a list of 1 descriptions"),
        ({'cat': [' ']}, {'cat': [{'Entities': []}]}, 'must be text'),
        ({'cat': ['a']}, {'cat': ['fur']}, 'must be an object'),
        ({'cat': ['a']}, {'cat': [{'Entities': 'fur'}]}, 'must be a list'),
        ({'cat': ['a']}, {'cat': [{'Entities': [{'name': 'fur'}]}]}, 'must list strings'),
    ],
)
def test_language_with_invalid_data_reports_file_and_cause(texts, graphs, cause):
    with pytest.raises(InputError, match=f'^pets.json.*{cause}'):
        ClassSet(['cat'], language=Language(texts, graphs, 'pets.json')).get_descriptions(1)


def test_describe_after_partial_failure_requests_only_missing_responses(tmp_path, capsys):
    requests, invalid_classes = [], {'dog'}

    def respond(request):
        requests.append(prompt := get_last_message(request))
        animal = 'dog' if 'dog' in prompt else 'cat'
        if 'JSON' not in prompt:
            return f'"The {animal} has trait {len(requests)}."'
        entities = ['zebra'] if animal in invalid_classes else [animal, 'fur']
        return f'Here it is:\n```json\n{json.dumps({"Entities": entities})}\n```'

    with ChatMock(respond) as server:
        command = ['describe', '--classes', 'house_cat,dog', '--out', str(tmp_path), '--count', '6']
        command += ['--model', 'mock', '--base-url', server.url, '--subject', 'a pet {}']
        assert main([*command, '--dry-run']) == 0
        assert '12 requests' in capsys.readouterr().out and not requests
        assert main(command) == 1
        assert "'dog' is skipped: the graph names no entity" in capsys.readouterr().err
        assert 'a pet house cat' in requests[0]
        assert list(Language.read(tmp_path).descriptions) == ['house cat']
        invalid_classes.clear()
        requests.clear()
        assert main(command) == 0
    assert len(requests) == 6 and all('JSON' in prompt for prompt in requests)
    cats, dogs = ClassSet(['house cat', 'dog'], language=tmp_path).get_descriptions(6)
    assert len({cat.text for cat in cats}) == 6 and cats[0].text == 'The cat has trait 1.'
    assert {dog.entities for dog in dogs} == {('dog', 'fur')}


def test_describe_with_edited_file_replaces_entry_only_with_overwrite(tmp_path, capsys):
    """The response cache keys were computed by commit 512c8f7. Never update them."""
    responses = {
        '3acdb96204e18a601c374c732eb5b165': 'A cat has fur.',
        '2411cd31bcefb0b360a33c1cf41b7e06': '{"Entities": ["cat"]}',
    }
    lines = [json.dumps(dict(version=1, key=key, reply=text)) for key, text in responses.items()]
    get_response_cache_path(tmp_path / 'classes').write_text('\n'.join(lines))
    path = tmp_path / 'description/classes.json'
    command = ['describe', '--classes', 'cat', '--count', '1', '--model', 'tiny']
    command += ['--out', str(tmp_path)]
    write_json(path, {'cat': ['Edited.'], 'dog': ['Edited.']})
    with pytest.raises(SystemExit, match='2'):
        main(command)
    assert '--overwrite' in capsys.readouterr().err and read_json(path)['cat'] == ['Edited.']
    assert main([*command, '--overwrite']) == 0
    assert read_json(path) == {'cat': ['A cat has fur.'], 'dog': ['Edited.']}
    write_json(path, {'dog': ['Edited again.']})
    assert main(command) == 0
    assert read_json(path) == {'cat': ['A cat has fur.'], 'dog': ['Edited again.']}


@pytest.mark.slow
def test_describe_with_local_llm_writes_only_valid_classes(tmp_path, capsys):
    out = tmp_path / 'language'
    command = ['describe', '--classes', 'rose,tulip', '--kind', 'flowers', '--count', '1']
    command += [
        '--out',
        str(out),
        *['--temperature', '0', '--max-tokens', '200', '--concurrency', '1'],
    ]
    with serve_local_llm(tmp_path) as url:
        status = main([*command, '--model', MODEL, '--base-url', url])
    # This small model often returns an invalid graph, whose class must be reported and skipped.
    errors = capsys.readouterr().err
    failed = [name for name in ('rose', 'tulip') if f"'{name}' is skipped" in errors]
    assert status == bool(failed)
    assert read_response_cache(get_response_cache_path(out / 'classes'))
    language = Language.read(out) if len(failed) < 2 else Language({}, {}, '')
    for name in ('rose', 'tulip'):
        assert (
            name not in language
            if name in failed
            else language.get_descriptions(name, 1)[0].entities
        )
