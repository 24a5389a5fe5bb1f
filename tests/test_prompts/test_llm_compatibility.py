"""The LLM client against reasoning models, other providers' formats, and older response caches."""

import json

import pytest

from mmrahp.prompts import llm, mining
from mmrahp.prompts.llm import LLMClient
from mmrahp.prompts.llm_naming import rename_super_entities
from mmrahp.prompts.response_cache import read_response_cache
from mmrahp.utils.errors import InputError
from mmrahp.utils.llm_settings import LLMSettings
from tests.test_prompts.chat_mock import ChatMock, MockResponse, get_last_message
from tests.test_prompts.test_llm import (
    build_requests,
    create_client,
    double_number,
    get_expected_responses,
)

TRUNCATED_RESPONSES = {
    'no content': MockResponse(None, finish_reason='length'),
    'unclosed tag': MockResponse('<think>{"n": 9}, or', finish_reason='length'),
    'HTTP 400': MockResponse(
        'Could not finish the message because max_tokens or model output limit was reached.',
        status=400,
    ),
}


def create_reasoning_model(required_tokens, truncated=TRUNCATED_RESPONSES['no content']):
    return lambda r: double_number(r) if r['max_tokens'] >= required_tokens else truncated


def get_token_limits(server):
    return [request['max_tokens'] for request in server.requests]


@pytest.mark.parametrize('truncated', TRUNCATED_RESPONSES.values(), ids=TRUNCATED_RESPONSES)
def test_client_token_limit_doubles_until_reasoning_fits_and_is_kept(truncated):
    with ChatMock(create_reasoning_model(5000, truncated)) as server:
        assert create_client(server).run_requests(
            build_requests(4)
        ).responses == get_expected_responses(4)
    assert get_token_limits(server) == [1024, 2048, 4096] + [8192] * 4
    assert all(r['temperature'] == 0 and 'response_format' in r for r in server.requests)


@pytest.mark.parametrize(
    ('max_tokens', 'text', 'expected_limits'),
    [
        (None, '', [1024, 2048, 4096, 8192, 16384, 32768]),
        (500, '', [500]),
        (None, 'and and and', [1024, 2048, 4096]),
        (500, 'and and and', [500] * 3),
    ],
)
def test_client_truncated_first_request_stops_the_run(max_tokens, text, expected_limits):
    message = f'truncated at {expected_limits[-1]:,} tokens.*--max-tokens.*--reasoning-effort'
    with (
        ChatMock(lambda _: MockResponse(text, finish_reason='length')) as server,
        pytest.raises(InputError, match=message),
    ):
        create_client(server, max_tokens=max_tokens).run_requests(build_requests(200))
    assert get_token_limits(server) == expected_limits


def test_client_rejected_token_limit_stops_the_run_with_both_causes():
    def respond(request):
        if request['max_tokens'] > 2048:
            return MockResponse('max_tokens is too large', status=400)
        return TRUNCATED_RESPONSES['no content']

    with ChatMock(respond) as server, pytest.raises(InputError, match='at 2,048 .*too large'):
        create_client(server).run_requests(build_requests(200))
    assert set(map(get_last_message, server.requests)) == {'0'}


def test_client_one_truncated_request_does_not_stop_a_working_run():
    truncated = TRUNCATED_RESPONSES['no content']
    with ChatMock(
        lambda r: truncated if get_last_message(r) == '1' else double_number(r)
    ) as server:
        results = create_client(server, concurrency=1).run_requests(build_requests(3))
    assert results.responses == {0: 0, 2: 4} and get_token_limits(server)[-2:] == [32768, 1024]


def test_client_run_without_any_usable_response_stops_early():
    with ChatMock(lambda _: 'no JSON') as server, pytest.raises(InputError, match='no valid JSON'):
        create_client(server, concurrency=1, attempts=1).run_requests(build_requests(200))
    assert len(server.requests) == llm.MAX_CONSECUTIVE_SERVER_FAILURES


def test_client_reasoning_effort_is_sent_only_when_set_and_keeps_earlier_responses(tmp_path):
    cache_path = tmp_path / 'answers.jsonl'
    with ChatMock(double_number) as server:
        for count, effort in ((1, None), (2, 'low'), (2, 'low'), (2, 'high')):
            create_client(server, cache_path, reasoning_effort=effort).run_requests(
                build_requests(count)
            )
    sent = [(get_last_message(r), r.get('reasoning_effort', 'absent')) for r in server.requests]
    assert sent == [('0', 'absent'), ('1', 'low'), ('1', 'high')]


def test_client_rejected_reasoning_effort_stops_the_run():
    rejection = MockResponse('Unrecognized request argument supplied: reasoning_effort', status=400)
    with ChatMock(lambda _: rejection) as server, pytest.raises(InputError, match='effort low'):
        create_client(server, reasoning_effort='low').run_requests(build_requests(20))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ('status', 'error'),
    [
        (429, {'type': 'insufficient_quota', 'code': None}),
        (429, {'type': 'insufficient_quota', 'code': 'a_future_code'}),
        (429, {'code': 'project_spend_limit_exceeded'}),
        (400, {'type': 'billing_not_active'}),
        (402, {'code': 402}),
    ],
)
def test_client_billing_error_stops_after_one_request(status, error):
    response = MockResponse(
        status=status, raw=json.dumps({'error': {'message': 'add funds', **error}})
    )
    with (
        ChatMock(lambda _: response) as server,
        pytest.raises(InputError, match='no credit.*funds'),
    ):
        create_client(server).run_requests(build_requests(20))
    assert len(server.requests) == 1


def test_client_content_list_gives_its_text_parts_without_reasoning():
    content = [
        {'type': 'thinking', 'thinking': [{'type': 'text', 'text': '{"n": 9}'}]},
        {'type': 'text', 'text': '{"n": '},
        {'type': 'text', 'text': '7}'},
    ]
    with ChatMock(lambda _: MockResponse(content)) as server:
        assert create_client(server).run_requests(build_requests(1)).responses == {0: 7}


@pytest.mark.parametrize(
    'refusal',
    [
        MockResponse(None, refusal='I cannot\nhelp'),
        MockResponse([{'type': 'refusal', 'refusal': 'I cannot help'}]),
    ],
)
def test_client_refusal_is_reported_and_not_retried(refusal):
    with ChatMock(lambda r: refusal if get_last_message(r) == '0' else double_number(r)) as server:
        results = create_client(server).run_requests(build_requests(2))
    assert results.failures == {0: 'the model refused: I cannot help'}
    assert results.responses == {1: 2} and len(server.requests) == 2


@pytest.mark.parametrize(
    ('path', 'expected_path', 'expected_header'),
    [
        ('/openai/deployments/d', '/openai/deployments/d', ('api-key', 'secret')),
        ('/openai/deployments/d/chat/completions', '/openai/deployments/d', ('api-key', 'secret')),
        ('/', '/openai/deployments/tiny-1', ('api-key', 'secret')),
        ('/openai/v1/', '/openai/v1', ('authorization', 'Bearer secret')),
    ],
)
def test_client_azure_url_keeps_its_api_version(monkeypatch, path, expected_path, expected_header):
    monkeypatch.setenv('OPENAI_API_KEY', 'secret')
    with ChatMock(double_number) as server:
        url = f'{server.url.removesuffix("/v1")}{path}?api-version=2024-10-21'
        assert create_client(server, base_url=url).run_requests(
            build_requests(1)
        ).responses == get_expected_responses(1)
    assert server.paths == [f'{expected_path}/chat/completions?api-version=2024-10-21']
    assert server.last_headers[expected_header[0]] == expected_header[1]


def test_client_key_in_the_query_stays_out_of_messages():
    with (
        ChatMock(lambda _: MockResponse('no route for key=secret-123', status=404)) as server,
        pytest.raises(InputError, match='no route') as error,
    ):
        create_client(server, base_url=f'{server.url}?key=secret-123').run_requests(
            build_requests(1)
        )
    assert 'secret' not in str(error.value)


def test_generate_bank_records_only_the_parameters_that_were_sent(tmp_path):
    def respond(request):
        if 'max_tokens' in request:
            return MockResponse("Use 'max_completion_tokens' instead", status=400)
        if 'temperature' in request:
            return MockResponse(
                "'temperature' is unsupported with this reasoning_effort", status=400
            )
        return '{"region_descriptions": ["side by side"]}'

    arguments = {'person': []}, ['on', 'by'], [('person', p, 'person') for p in ('on', 'by')]
    with ChatMock(respond) as server:
        llm_client = create_client(server, tmp_path / 'answers.jsonl', reasoning_effort='low')
        record = mining.generate_bank(llm_client, *arguments)[0].llm
    assert mining.generate_bank(llm_client, *arguments)[0].llm == record  # From the cache.
    sent = dict(max_completion_tokens=1024, reasoning_effort='low', response_format='json_schema')
    del record['prompt']
    assert record == dict(model='tiny-1', **sent, requests=[dict(count=2, parameters=sent)])


def test_client_retry_temperature_is_recorded():
    with ChatMock(
        lambda r: double_number(r) if r['temperature'] >= int(get_last_message(r)) / 2 else ''
    ) as server:
        summary = create_client(server).run_requests(build_requests(2)).summarize_parameters()
    assert 'temperature' not in summary
    assert [group['parameters']['temperature'] for group in summary['requests']] == [0, 0.7]


@pytest.mark.parametrize('settings', [{}, dict(reasoning_effort='low', max_tokens=9)])
def test_response_cache_without_parameters_is_reused_without_a_server(tmp_path, settings):
    """The keys were computed by commit 512c8f7. Never update them: users paid for such files."""
    responses = {
        'd5610f8f74ff2c4c06baec6d11cbdbc9': '{"region_descriptions": ["legs on shoulders"]}',
        '0b727c39930131ebc2e1d6d80b46b4ae': '{"names": ["companion"]}',
    }
    cache_path = tmp_path / 'bank.json.answers.jsonl'
    lines = [json.dumps(dict(version=1, key=key, reply=text)) for key, text in responses.items()]
    cache_path.write_text('\n'.join(lines) + '\n')
    llm_client, triplet = (
        LLMClient(LLMSettings('tiny', **settings), cache_path),
        ('person', 'riding', 'person'),
    )
    bank, _ = mining.generate_bank(llm_client, {'person': []}, ['riding'], [triplet])
    assert bank.descriptions == {triplet: ['legs on shoulders']}
    assert bank.llm['requests'] == [dict(count=1, parameters=None)]
    assert rename_super_entities({'pets': ['cat', 'dog']}, llm_client) == (
        {'companion': ['cat', 'dog']},
        {},
    )
    assert read_response_cache(cache_path).keys() == responses.keys()
