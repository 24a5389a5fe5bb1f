import asyncio
import json
import socket
from collections import Counter

import pytest

from mmrahp.prompts import llm
from mmrahp.prompts.llm import LLMClient, LLMRequest, build_object_schema, parse_json_object
from mmrahp.prompts.response_cache import open_response_cache, read_response_cache
from mmrahp.utils.errors import InputError
from mmrahp.utils.llm_settings import LLMSettings
from tests.test_prompts.chat_mock import ChatMock, MockResponse, get_last_message

SCHEMA = build_object_schema({'n': {'type': 'integer'}})
SHORT_RETRY_HEADERS = {'retry-after-ms': 1}


def build_requests(count):
    return {
        n: LLMRequest(
            [{'role': 'user', 'content': str(n)}], lambda r: parse_json_object(r)['n'], SCHEMA
        )
        for n in range(count)
    }


def double_number(request):
    return json.dumps({'n': 2 * int(get_last_message(request))})


def get_expected_responses(count):
    return {n: 2 * n for n in range(count)}


def create_client(server, cache_path=None, **settings):
    return LLMClient(
        LLMSettings(**{'model': 'tiny-1', 'base_url': server.url, **settings}), cache_path
    )


def script_responses(*responses):
    script = list(responses)
    return lambda request: script.pop(0) if script else double_number(request)


def test_client_concurrent_requests_respect_limit_and_order():
    with ChatMock(lambda request: MockResponse(double_number(request), delay=0.3)) as server:
        results = create_client(server, concurrency=4).run_requests(build_requests(10))
    assert list(results.responses.items()) == list(get_expected_responses(10).items())
    assert 1 < server.max_in_flight <= 4
    assert server.requests[0]['response_format']['json_schema']['schema'] == SCHEMA


@pytest.mark.parametrize(
    'failure',
    [
        MockResponse(status=429, headers=SHORT_RETRY_HEADERS),
        MockResponse(status=500, headers=SHORT_RETRY_HEADERS),
        MockResponse('{"n": 7}', delay=5),
    ],
    ids=['429', '500', 'timeout'],
)
def test_client_transient_failure_is_retried(failure):
    with ChatMock(script_responses(failure)) as server:
        assert create_client(server, timeout=1.5).run_requests(
            build_requests(1)
        ).responses == get_expected_responses(1)
    assert len(server.requests) >= 2


def test_client_429_delays_all_requests():
    limited = MockResponse(status=429, headers={'retry-after': 1})
    with ChatMock(script_responses(limited)) as server:
        results = create_client(server, retries=0).run_requests(build_requests(3))
    assert results.responses == {1: 2, 2: 4}
    assert server.arrivals[1] - server.arrivals[0] >= 1


def test_client_requests_per_minute_limits_rate():
    with ChatMock(double_number) as server:
        create_client(server, requests_per_minute=200).run_requests(build_requests(5))
    assert server.arrivals[-1] - server.arrivals[0] >= 0.6


@pytest.mark.parametrize(
    ('response', 'cause'),
    [
        (MockResponse(' \n'), 'empty'),
        (MockResponse('{"n": 1}', finish_reason='length'), 'truncated'),
        (MockResponse('{"n": 1'), 'no valid JSON'),
        (MockResponse(raw='{"choices": []}'), 'not a chat completion'),
        (MockResponse(raw='<html>'), 'not a chat completion'),
    ],
)
def test_client_invalid_response_is_retried_and_not_cached(tmp_path, response, cause):
    cache_path = tmp_path / 'answers.jsonl'
    with ChatMock(lambda r: response if get_last_message(r) == '1' else double_number(r)) as server:
        results = create_client(server, cache_path).run_requests(build_requests(3))
    assert results.responses == {0: 0, 2: 4}
    assert list(results.failures) == [1] and cause in results.failures[1]
    temperatures = [r['temperature'] for r in server.requests if get_last_message(r) == '1']
    assert temperatures == [0, 0.7, 0.7]
    assert sorted(r.text for r in read_response_cache(cache_path).values()) == [
        '{"n": 0}',
        '{"n": 4}',
    ]


@pytest.mark.parametrize(
    ('response', 'cause'),
    [
        (MockResponse('Incorrect key sk-secret-1', status=401), 'OPENAI_API_KEY is wrong'),
        (MockResponse('unknown to sk-secret-1', status=404), "no model 'tiny-1'"),
        (MockResponse('pay up', status=429, code='insufficient_quota'), 'pay up'),
    ],
)
def test_client_wrong_key_model_or_account_stops_after_one_request(monkeypatch, response, cause):
    monkeypatch.setenv('OPENAI_API_KEY', 'sk-secret-1\n')
    with ChatMock(lambda _: response) as server, pytest.raises(InputError, match=cause) as error:
        create_client(server).run_requests(build_requests(20))
    assert len(server.requests) == 1
    assert server.keys == {'Bearer sk-secret-1'}
    assert 'secret' not in str(error.value)


def test_client_closed_port_is_reported_without_password():
    with socket.socket() as closed_socket:
        closed_socket.bind(('127.0.0.1', 0))
        address = f'127.0.0.1:{closed_socket.getsockname()[1]}'
        settings = LLMSettings('tiny-1', f'http://me:secret@{address}/v1')
        with pytest.raises(InputError, match=f'cannot reach http://{address}/v1') as error:
            LLMClient(settings).run_requests(build_requests(1))
    assert 'secret' not in str(error.value)


def test_client_unsupported_parameters_are_detected_once():
    def reject_parameters(request):
        for name, message in (
            ('max_tokens', "Use 'max_completion_tokens' instead"),
            ('temperature', "'temperature' does not support 0"),
            ('response_format', 'bad request'),
        ):
            if name in request:
                return MockResponse(message, status=400)
        return f'<think>{{hm}}</think>Sure:\n```json\n{double_number(request)}\n```'

    with ChatMock(reject_parameters) as server:
        assert create_client(server).run_requests(
            build_requests(5)
        ).responses == get_expected_responses(5)
    assert len(server.requests) == 5 + 3
    assert server.requests[-1]['max_completion_tokens'] == 1024


def test_client_one_rejected_request_keeps_run_and_structured_output():
    refusal = MockResponse('filtered', status=400)
    with ChatMock(lambda r: refusal if get_last_message(r) == '0' else double_number(r)) as server:
        results = create_client(server).run_requests(build_requests(3))
    assert results.failures == {0: 'HTTP 400: filtered'}
    assert 'response_format' in server.requests[-1]


def test_client_rerun_after_partial_write_sends_only_missing_requests(tmp_path):
    cache_path = tmp_path / 'answers.jsonl'
    with ChatMock(double_number) as server:
        create_client(server, cache_path, concurrency=1).run_requests(build_requests(4))
        cache_path.write_bytes(cache_path.read_bytes()[:-9])
        assert create_client(server, cache_path).estimate_cost(build_requests(6))[:2] == (3, 3)
        assert create_client(server, cache_path).run_requests(
            build_requests(6)
        ).responses == get_expected_responses(6)
    assert Counter(map(get_last_message, server.requests)) == Counter('0123345')
    # The server has stopped.
    assert create_client(server, cache_path).run_requests(
        build_requests(6)
    ).responses == get_expected_responses(6)
    assert (
        create_client(server, cache_path, model='other').estimate_cost(build_requests(6)).requests
        == 6
    )


def test_client_consecutive_failures_stop_run_and_are_retried_last(tmp_path):
    cache_path, unavailable = tmp_path / 'answers.jsonl', MockResponse('down', status=503)
    with ChatMock(
        lambda r: double_number(r) if get_last_message(r) == '5' else unavailable
    ) as server:
        sequential_client = create_client(server, cache_path, retries=0, concurrency=1)
        with pytest.raises(InputError, match='HTTP 503: down'):
            sequential_client.run_requests(build_requests(100))
        assert len(server.requests) == 6 + llm.MAX_CONSECUTIVE_SERVER_FAILURES
        server.requests.clear()
        server.respond = double_number
        assert sequential_client.run_requests(
            build_requests(8)
        ).responses == get_expected_responses(8)
    assert ''.join(map(get_last_message, server.requests)) == '6701234'


def test_client_locked_response_cache_is_rejected(tmp_path):
    cache_path = tmp_path / 'answers.jsonl'
    with ChatMock(double_number) as server, open_response_cache(cache_path):  # noqa: SIM117
        with pytest.raises(InputError, match='another run'):
            create_client(server, cache_path).run_requests(build_requests(1))


def test_client_running_event_loop_is_supported():
    async def run_in_event_loop():
        return create_client(server).run_requests(build_requests(2))

    with ChatMock(double_number) as server:
        assert asyncio.run(run_in_event_loop()).responses == get_expected_responses(2)


@pytest.mark.parametrize(
    ('settings', 'cause'),
    [
        ({'model': ''}, 'OPENAI_MODEL'),
        ({'base_url': 'no scheme'}, 'base URL must look like'),
        ({'concurrency': 0}, 'concurrency must be'),
        ({'timeout': float('nan')}, 'timeout must be'),
    ],
)
def test_client_invalid_settings_send_no_request(settings, cause):
    with ChatMock(double_number) as server, pytest.raises(InputError, match=cause):
        create_client(server, **settings).run_requests(build_requests(1))
    assert not server.requests
