"""`mmrahp prompts`, as a user runs it."""

import json
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from mmrahp.cli import main
from mmrahp.prompts import FilePromptBank
from mmrahp.prompts.response_cache import get_response_cache_path, read_response_cache
from mmrahp.utils.files import read_json, write_json
from tests.test_prompts.chat_mock import ChatMock, MockResponse, get_last_message
from tests.test_prompts.local_llm import MODEL, serve_local_llm

GENERATE = 'generate --super-entities groups.json --out bank.json'


@pytest.fixture
def run_prompts(tmp_path, monkeypatch, capsys):
    """Run a command line in a directory with groups.json; return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    write_json('groups.json', {'person': ['man', 'woman'], 'vehicle': ['bike', 'car']})

    def run(line):
        try:
            status = main(['prompts', *line.split()])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run


def echo_triplet(request):
    words = [line.partition(': ')[2] for line in get_last_message(request).splitlines()]
    return json.dumps({'region_descriptions': [f'{" ".join(words)}, closely']})


def test_prompts_cluster_then_generate_builds_usable_bank(run_prompts, monkeypatch):
    command = 'cluster --objects dog,cat,car,bus --count 2 --out groups.json --overwrite'
    assert run_prompts(command)[:2] == (0, '')
    animals, vehicles = sorted(
        clusters := read_json('groups.json'), key=lambda g: 'car' in clusters[g]
    )
    assert clusters == {animals: ['cat', 'dog'], vehicles: ['bus', 'car']}
    with ChatMock(echo_triplet) as server:
        for name, value in (('BASE_URL', server.url), ('MODEL', 'tiny'), ('API_KEY', 'sk-secret')):
            monkeypatch.setenv(f'OPENAI_{name}', value)
        status, out, _ = run_prompts(f'{GENERATE} --predicates chasing,in --dry-run')
        assert status == 0 and out.startswith('8 requests (0 cached), about ')
        assert not server.requests
        assert run_prompts(f'{GENERATE} --predicates chasing,in')[:2] == (0, '')
        assert run_prompts(f'{GENERATE} --predicates chasing,in,on')[0] == 0
    assert len(server.requests) == 12
    assert read_json('bank.json')['llm']['model'] == 'tiny'
    assert 'secret' not in json.dumps(
        [read_json('bank.json'), read_response_cache(get_response_cache_path('bank.json'))]
    )
    content = json.loads(
        run_prompts('show puppy chases bus --bank bank.json --model fast --json')[1]
    )
    assert content['triplet'] == [animals, 'chases', vehicles]
    assert content['region_prompts'] == [
        f'A region that reflects {animals} chasing {vehicles}, closely'
    ]
    report = run_prompts('encode bank.json --encoder CLIP')[2]
    assert '12 entity-aware and 12 region-aware prompts' in report


@pytest.mark.parametrize(
    ('option', 'fixture_name'), [('', 'default_inferencer'), ('--model fast', 'inferencer')]
)
def test_show_and_encode_use_the_bank_and_encoder_of_the_model(
    run_prompts, option, fixture_name, request, monkeypatch
):
    model = request.getfixturevalue(fixture_name).model
    bank = model.classifier.bank
    content = json.loads(run_prompts(f'show man riding horse --json {option}')[1])
    assert set(content['triplet'][::2]) <= set(bank.super_entities)
    assert content['entity_prompt'] == bank.format_entity_prompt(*content['triplet'])

    write_json('reference.json', {'person_riding_person': ['A saddle.']})
    write_json('map.json', {'person': ['man']})
    run_prompts('import reference.json --super-entities map.json --out bank.json')
    monkeypatch.setattr(model.encoder, 'encode_text', Mock(wraps=model.encoder.encode_text))
    assert run_prompts(f'encode bank.json {option}')[0] == 0
    assert model.encoder.encode_text.call_args.args[0] == ['A region that reflects A saddle.']


def test_generate_killed_run_resumes_from_cache(run_prompts):
    stalled = threading.Event()

    def stall_sixth_request(request):
        if len(server.requests) == 6:
            stalled.set()
            return MockResponse(echo_triplet(request), delay=30)
        return echo_triplet(request)

    with ChatMock(stall_sixth_request) as server:
        line = f'{GENERATE} --predicates on,near --model tiny --base-url {server.url}'
        command = [sys.executable, '-m', 'mmrahp', 'prompts', *line.split(), '--concurrency=1']
        with subprocess.Popen(command) as process:
            stalled.wait(120)
            process.kill()
        status, _, err = run_prompts(line)
    assert status == 0 and '3 requests (5 cached)' in err
    assert len(server.requests) == 9
    texts = FilePromptBank('bank.json').descriptions('person', 'near', 'vehicle')
    assert texts == ('person near vehicle, closely',)


def test_generate_failed_triplets_are_reported_and_others_written(run_prompts):
    with ChatMock(
        lambda r: '' if 'Subject: vehicle' in get_last_message(r) else echo_triplet(r)
    ) as server:
        status, _, err = run_prompts(
            f'{GENERATE} --predicates on --model tiny --base-url {server.url}'
        )
    assert status == 1
    assert 'vehicle, on, person: the response is empty' in err and '2 triplets got no' in err
    assert list(read_json('bank.json')['descriptions']['on']) == ['person']


@pytest.mark.parametrize(
    ('option', 'expected'),
    [('', ['rides', 'near']), ('--predicates riding,under', ['riding'])],
)
def test_generate_triplets_from_requests_only_dataset_triplets(run_prompts, option, expected):
    objects = [{'label': name, 'box': [0, 0, 9, 9]} for name in ('man', 'Woman', 'motorcycle')]
    triplets = [(0, 'rides', 2), (1, 'Rides', 2), (0, 'near', 2)]
    relations = [dict(zip(('subject', 'predicate', 'object'), triplet)) for triplet in triplets]
    write_json('a.jsonl', {'image': 'a.jpg', 'objects': objects, 'relations': relations}, None)
    with ChatMock(echo_triplet) as server:
        line = f'{GENERATE} --triplets-from a.jsonl {option} --model tiny --base-url {server.url}'
        assert run_prompts(line)[0] == 0
    expected_messages = [
        f'Subject: person\nPredicate: {name}\nObject: vehicle' for name in expected
    ]
    assert list(map(get_last_message, server.requests)) == expected_messages


def test_cluster_without_model_option_sends_no_request(run_prompts, monkeypatch):
    with ChatMock(lambda _: '{"names": ["Companion"]}') as server:
        monkeypatch.setenv('OPENAI_BASE_URL', server.url)
        monkeypatch.setenv('OPENAI_MODEL', 'tiny')
        line = 'cluster --objects cat,dog --mapping vg30'
        assert json.loads(run_prompts(line)[1]) == {'pets': ['cat', 'dog']}
        assert json.loads(run_prompts(f'{line} --model tiny')[1]) == {'companion': ['cat', 'dog']}


@pytest.mark.parametrize(
    'command',
    [
        'cluster --objects cat,dog --mapping vg30 --model tiny --base-url {}',
        'generate --super-entities groups.json --predicates on --model tiny --base-url {}',
        'import reference.json',
    ],
)
def test_prompts_modified_output_is_replaced_only_with_overwrite(run_prompts, command):
    write_json('reference.json', {'pets_under_table': ['Paws between table legs.']})
    response = '{"names": ["companion"], "region_descriptions": ["side by side"]}'
    with ChatMock(lambda _: response) as server:
        command = command.format(server.url)
        write_json('out.json', 'edited')
        status, _, err = run_prompts(f'{command} --out out.json')
        assert status == 2 and '--overwrite' in err
        assert read_json('out.json') == 'edited' and not server.requests
        assert run_prompts(f'{command} --out out.json --overwrite')[0] == 0
        assert run_prompts(f'{command} --out out.json')[0] == 0
        assert json.loads(run_prompts(f'{command} --out -')[1]) == read_json('out.json')
    assert not get_response_cache_path('./-').exists()


def test_prompts_bank_over_triplet_limit_is_rejected(run_prompts):
    names = [f'kind{index}' for index in range(200)]
    for predicate_count, expected_status in ((30, 0), (31, 2)):
        entries = {
            f'{name}_on{i % predicate_count}_{name}': ['a b'] for i, name in enumerate(names)
        }
        write_json('reference.json', entries)
        assert run_prompts('import reference.json --out bank.json')[0] == expected_status
    assert run_prompts('show kind0 on0 kind0 --bank bank.json')[0] == 0
    bank = read_json('bank.json')
    bank['descriptions']['under'] = {}
    write_json('bank.json', bank)
    status, _, err = run_prompts('show kind0 on0 kind0 --bank bank.json')
    assert status == 2 and 'bank.json: 31 predicates' in err and '1,200,000' in err


def test_show_imported_bank_prints_both_prompt_levels(run_prompts):
    write_json('reference.json', {'pets_under_table': ['Paws between table legs.']})
    assert '1 of 900 triplets' in run_prompts('import reference.json --out bank.json')[2]
    assert run_prompts('show dog under desk --bank bank.json')[1].splitlines() == [
        'Super entities: dog -> pets, desk -> table',
        'Entity-aware prompt:',
        '  A photo of a pets under a table',
        'Region-aware prompts:',
        '  A region that reflects Paws between table legs.',
    ]


@pytest.mark.parametrize(
    ('line', 'cause'),
    [
        ('cluster --objects cat,dog --count 5', 'from 1 to 2'),
        ('cluster --objects cat,dog --mapping vg31', 'nor a builtin map'),
        (GENERATE, 'pass --predicates'),
        (f'{GENERATE} --predicates on', 'OPENAI_MODEL'),
        ('generate --super-entities groups.json --predicates on --out groups.json', 'input'),
        ('generate --super-entities groups.json --predicates on --out .', 'directory'),
        ('cluster --objects cat --mapping vg30 --out groups.csv', 'not in .csv format'),
        ('show a on b --encoder os.system', 'no such encoder'),
        ('show a on b --bank groups.json', 'not a prompt bank'),
    ],
)
def test_prompts_invalid_input_exits_with_cause(run_prompts, line, cause):
    status, out, err = run_prompts(line)
    assert (status, out) == (2, '') and cause in err.splitlines()[-1]


def test_generate_real_server_without_schema_support_writes_bank(run_prompts, tmp_path):
    write_json('groups.json', {'person': ['man']})
    with serve_local_llm(tmp_path) as url:
        line = f'{GENERATE} --predicates riding --base-url {url} --timeout 600 --attempts 1'
        status, _, err = run_prompts(f'{line} --model nobody/none')
        assert status == 2 and "rejected the model 'nobody/none'" in err
        status, _, err = run_prompts(f'{line} --model {MODEL} --max-tokens 3')
        assert status == 1 and 'truncated' in err
        assert not read_response_cache(get_response_cache_path('bank.json'))
        # Rounding on another processor may cause a repetition loop, hence the attempts.
        status, _, err = run_prompts(f'{line} --model {MODEL} --max-tokens 250 --attempts 12')
        assert status == 0, err
    texts = FilePromptBank('bank.json').descriptions('person', 'riding', 'person')
    [response] = read_response_cache(get_response_cache_path('bank.json')).values()
    assert texts and all(text in response.text for text in texts)
    assert run_prompts(f'{line} --model {MODEL}')[0] == 0  # The response is cached.
