"""The LLM client: concurrent requests, with each response validated and cached on arrival."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from mmrahp.prompts.response_cache import (
    InvalidResponseError,
    RequestFailedError,
    Response,
    TruncatedResponseError,
    open_response_cache,
    read_response_cache,
)
from mmrahp.utils.errors import InputError
from mmrahp.utils.llm_settings import INITIAL_TOKEN_LIMIT, MAX_TOKEN_LIMIT, LLMSettings

if TYPE_CHECKING:
    from mmrahp.prompts.chat import ChatConnection

CHARACTERS_PER_TOKEN = 4
OVERHEAD_TOKENS_PER_MESSAGE = 4
# At temperature 0 a second attempt would return the same invalid response.
RETRY_TEMPERATURE = 0.7
# A run stops at either limit, which bounds the time and money that a broken setup wastes.
MAX_CONSECUTIVE_SERVER_FAILURES = 10
MAX_CONSECUTIVE_FAILURES = 50


@dataclass(frozen=True)
class LLMRequest:
    """One request.

    Attributes:
        messages: The chat messages, each with a ``role`` and a ``content``.
        parse: Converts a response's text, and raises ``ValueError`` if it is invalid.
        schema: The response's JSON schema, for servers that enforce one. ``parse`` always runs.
        response_tokens: The length of a typical response, for cost estimates.
    """

    messages: Sequence[dict[str, str]]
    parse: Callable[[str], Any] = str
    schema: dict[str, Any] | None = None
    response_tokens: int = 100


@dataclass
class RequestResults:
    """Parsed responses and error messages, by the caller's keys and in their order.

    ``parameters`` has the request parameters of each response, as in :class:`Response`.
    """

    responses: dict[Any, Any] = field(default_factory=dict)
    failures: dict[Any, str] = field(default_factory=dict)
    parameters: dict[Any, dict[str, Any] | None] = field(default_factory=dict)

    def summarize_parameters(self) -> dict[str, Any]:
        """Return the parameters that all requests shared, and each distinct set with its count."""
        parameter_sets = [parameters or {} for parameters in self.parameters.values()]
        shared = {
            name: value
            for name, value in next(iter(parameter_sets), {}).items()
            if all(parameters.get(name) == value for parameters in parameter_sets)
        }
        counts = Counter(json.dumps(sent, sort_keys=True) for sent in self.parameters.values())
        requests = [dict(count=n, parameters=json.loads(sent)) for sent, n in counts.most_common()]
        return {**shared, 'requests': requests}


class _TokenLimitError(InvalidResponseError):
    """A response is still truncated at the largest permitted token limit."""


class CostEstimate(NamedTuple):
    """The cost of a run without retries. Token counts are approximate."""

    requests: int
    cached: int
    input_tokens: int
    output_tokens: int

    def __str__(self) -> str:
        return (
            f'{self.requests:,} requests ({self.cached:,} cached), about '
            f'{self.input_tokens:,} input tokens and {self.output_tokens:,} output tokens'
        )


class LLMClient:
    """Sends requests to an OpenAI-compatible server.

    Args:
        cache_path: The response cache. A cached request is sent again only if the model, the
            temperature, the messages or an explicit reasoning effort differ.
    """

    def __init__(self, settings: LLMSettings, cache_path: str | Path | None = None) -> None:
        self.settings = settings
        self.cache_path = None if cache_path is None else Path(cache_path)

    def estimate_cost(self, requests: Mapping[Any, LLMRequest]) -> CostEstimate:
        """Count what ``run_requests`` would send. This needs no server and no key."""
        cached = self.read_cached_results(requests).responses
        missing = [request for name, request in requests.items() if name not in cached]
        lengths = [len(message['content']) for item in missing for message in item.messages]
        tokens = sum(lengths) // CHARACTERS_PER_TOKEN + len(lengths) * OVERHEAD_TOKENS_PER_MESSAGE
        output_tokens = sum(request.response_tokens for request in missing)
        return CostEstimate(len(missing), len(cached), tokens, output_tokens)

    def read_cached_results(self, requests: Mapping[Any, LLMRequest]) -> RequestResults:
        """Return the parsed responses that are in the cache."""
        responses, results = read_response_cache(self.cache_path), RequestResults()
        # Adding `reasoning_effort` to a stopped run must not discard the responses before it.
        efforts = dict.fromkeys([self.settings.reasoning_effort, None])
        for name, request in requests.items() if responses else ():
            keys = (self.compute_cache_key(request, effort) for effort in efforts)
            if response := next((responses[key] for key in keys if key in responses), None):
                with suppress(ValueError):
                    results.responses[name] = request.parse(response.text)
                    results.parameters[name] = response.parameters
        return results

    def compute_cache_key(self, request: LLMRequest, reasoning_effort: str | None = None) -> str:
        """Never change this formula: that would invalidate users' paid, cached responses."""
        fields = [self.settings.model, float(self.settings.temperature), request.messages]
        fields += [reasoning_effort] if reasoning_effort else []
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]

    def run_requests(
        self, requests: Mapping[Any, LLMRequest], progress_title: str = 'Requests'
    ) -> RequestResults:
        """Get each request's response, from the cache or the server.

        Raises:
            InputError: The key, model or address is wrong, or too many consecutive requests fail.
                The responses received until then are cached.
        """
        with open_response_cache(self.cache_path) as append:
            run = _Run(self, requests, append)
            if run.pending and _is_event_loop_running():  # As in a notebook; a thread has one loop.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, run.execute(progress_title)).result()
            elif run.pending:
                asyncio.run(run.execute(progress_title))
        results = run.results
        tables: list[dict[Any, Any]] = [results.responses, results.failures, results.parameters]
        return RequestResults(*({n: table[n] for n in requests if n in table} for table in tables))


class _Run:
    """The state of one ``run_requests``."""

    def __init__(
        self,
        client: LLMClient,
        requests: Mapping[Any, LLMRequest],
        append: Callable[[str, Response], None],
    ) -> None:
        self.client, self.requests, self.append = client, requests, append
        self.results = client.read_cached_results(requests)
        names, cached = list(requests), self.results.responses
        # Earlier failures come last, so that they cannot stop the run before new requests.
        start = max((index + 1 for index, name in enumerate(names) if name in cached), default=0)
        self.pending = [name for name in names[start:] + names[:start] if name not in cached]
        self.server_failure_count = self.failure_count = self.success_count = 0
        self.token_limit = client.settings.max_tokens or INITIAL_TOKEN_LIMIT

    async def execute(self, progress_title: str) -> None:
        from mmrahp.prompts.chat import ChatConnection  # Estimates and reruns work without openai.

        settings = self.client.settings
        connection = ChatConnection(settings)
        try:
            await connection.check_reachable()
            total, done = len(self.requests), len(self.results.responses)
            with tqdm(
                desc=progress_title, total=total, initial=done, unit=' responses', delay=2
            ) as progress:
                # The first is sent alone, so a wrong key, model or parameter costs one request.
                await self._run_worker(connection, iter(self.pending[:1]), progress)
                remaining = iter(self.pending[1:])
                async with asyncio.TaskGroup() as group:
                    for _ in range(settings.concurrency):
                        group.create_task(self._run_worker(connection, remaining, progress))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await connection.close()

    async def _run_worker(
        self, connection: ChatConnection, names: Iterator[Hashable], progress: tqdm
    ) -> None:
        for name in names:
            try:
                parsed, response = await self._request_with_retries(connection, self.requests[name])
            except (InvalidResponseError, RequestFailedError) as error:
                self._record_failure(connection, name, error)
            else:
                self.results.responses[name] = parsed
                self.results.parameters[name] = response.parameters
                self.server_failure_count = self.failure_count = 0
                self.success_count += 1
            progress.update()

    def _record_failure(self, connection: ChatConnection, name: Hashable, error: Exception) -> None:
        """Count a failure, and raise ``InputError`` if the other requests would fail too."""
        self.results.failures[name] = str(error)
        is_truncated = isinstance(error, _TokenLimitError)
        if is_truncated and not self.success_count and len(self.pending) > 1:
            raise InputError(
                f'{connection.address}: {error}. Earlier responses are cached.'
            ) from None
        # Until one response is valid, invalid responses count against the lower limit too.
        is_server_failure = isinstance(error, RequestFailedError) or not self.results.responses
        self.server_failure_count += is_truncated or is_server_failure
        self.failure_count += 1
        if (
            self.server_failure_count >= MAX_CONSECUTIVE_SERVER_FAILURES
            or self.failure_count >= MAX_CONSECUTIVE_FAILURES
        ):
            raise InputError(
                f'{connection.address}: stopped after {self.failure_count} consecutive '
                f'failed requests; the last error: {error}. Earlier responses are cached.'
            ) from None

    async def _request_with_retries(
        self, connection: ChatConnection, request: LLMRequest
    ) -> tuple[Any, Response]:
        settings = self.client.settings
        temperature, attempts_left = settings.temperature, settings.attempts
        token_limit, truncated_limit = self.token_limit, None
        while True:
            try:
                response = await connection.request_completion(
                    request.messages, request.schema, temperature, token_limit
                )
                parsed = _parse_response(request, response.text)
                break
            except TruncatedResponseError as error:
                truncated_limit = token_limit
                token_limit = settings.max_tokens or min(2 * token_limit, MAX_TOKEN_LIMIT)
                # Truncated text may be a repetition loop, which a higher temperature can end.
                # Reasoning without text only needs more tokens, and uses no attempt.
                if error.has_text:
                    attempts_left -= 1
                    temperature = max(temperature, RETRY_TEMPERATURE)
                if not attempts_left or (token_limit == truncated_limit and not error.has_text):
                    raise _TokenLimitError(_describe_truncation(truncated_limit)) from None
            except InvalidResponseError:
                attempts_left -= 1
                temperature = max(temperature, RETRY_TEMPERATURE)
                if not attempts_left:
                    raise
            except RequestFailedError as error:
                if truncated_limit in (None, token_limit):
                    raise
                raise _TokenLimitError(
                    f'{_describe_truncation(truncated_limit)} '
                    f'(a request for {token_limit:,} failed: {error})'
                ) from None
        self.token_limit = max(self.token_limit, token_limit)
        self.append(self.client.compute_cache_key(request, settings.reasoning_effort), response)
        return parsed, response


def _describe_truncation(token_limit: int | None) -> str:
    return (
        f'the response was truncated at {token_limit:,} tokens: raise --max-tokens, or lower '
        '--reasoning-effort for a reasoning model'
    )


def _parse_response(request: LLMRequest, text: str) -> Any:
    try:
        return request.parse(text)
    except ValueError as error:
        raise InvalidResponseError(str(error)) from error


def _is_event_loop_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def parse_json_object(text: str) -> dict[str, Any]:
    """Return the JSON object in a response, which may follow a preamble or a code fence."""
    try:
        return json.JSONDecoder().raw_decode(text, text.index('{'))[0]
    except ValueError, RecursionError:
        raise InvalidResponseError('the response contains no valid JSON object') from None


def build_object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of an object in the strict form that structured output requires."""
    return {
        'type': 'object',
        'properties': properties,
        'required': list(properties),
        'additionalProperties': False,
    }
