"""A connection to an OpenAI-compatible server: rate limits, parameter fallbacks and errors."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from mmrahp.prompts import chat_protocol as protocol
from mmrahp.prompts.response_cache import (
    InvalidResponseError,
    RequestFailedError,
    Response,
    TruncatedResponseError,
)
from mmrahp.utils.errors import InputError
from mmrahp.utils.extras import require_extra
from mmrahp.utils.llm_settings import LLMSettings

with require_extra('prompts'):
    import openai

# The openai client gives up on a longer Retry-After.
MAX_BACKOFF_SECONDS = 120.0
# A query value this long may be a key. Redacting shorter ones would garble messages.
MIN_SECRET_LENGTH = 8


class ChatConnection:
    """Sends chat requests. ``InputError`` means that no request can succeed.

    The openai client retries 408, 409, 429, 5xx and timeouts, following ``Retry-After``.
    In addition, a 429 delays all requests, not only the one that received it.
    """

    def __init__(self, settings: LLMSettings) -> None:
        self.settings = settings
        self._api_key = os.environ.get('OPENAI_API_KEY', '').strip()
        if not settings.model:
            raise InputError('no LLM is specified: pass --model or set OPENAI_MODEL')
        if not (self._api_key or settings.base_url):
            raise InputError('set OPENAI_API_KEY, or pass --base-url for a server without keys')
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError('OPENAI_API_KEY contains non-ASCII or control characters')
        endpoint = protocol.parse_endpoint(settings.base_url or 'https://api.openai.com/v1')
        self.address = endpoint.address
        query_secrets = [
            value
            for name, value in endpoint.query.items()
            if name != 'api-version' and len(value) >= MIN_SECRET_LENGTH
        ]
        self._secrets = [secret for secret in (self._api_key, *query_secrets) if secret]
        hooks: Any = {'request': [self._throttle_request], 'response': [self._handle_rate_limit]}
        options: dict[str, Any] = dict(
            api_key=self._api_key or 'none',
            base_url=endpoint.base_url,
            default_query=endpoint.query,
            timeout=settings.timeout,
            max_retries=settings.retries,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks=hooks),
        )
        self._client = (
            openai.AsyncAzureOpenAI(api_version=endpoint.query['api-version'], **options)
            if endpoint.is_azure
            else openai.AsyncOpenAI(**options)
        )
        self._next_request_time = 0.0
        self._unsupported_parameters: set[str] = set()

    async def check_reachable(self) -> None:
        """Fail immediately on a wrong address, for which retries would take a minute."""
        try:
            await self._client.with_options(max_retries=0, timeout=5).models.list()
        except openai.APITimeoutError, openai.APIStatusError, ValueError, AttributeError:
            pass  # The server is reachable. Not every server lists its models.
        except openai.APIConnectionError as error:
            raise self._build_connection_error(error) from None

    async def close(self) -> None:
        await self._client.close()

    async def request_completion(
        self,
        messages: Sequence[dict[str, str]],
        schema: dict[str, Any] | None,
        temperature: float,
        max_tokens: int,
    ) -> Response:
        """Return a response, or raise ``InvalidResponseError`` or ``RequestFailedError``."""
        dropped = set(self._unsupported_parameters)
        while True:
            options = self._build_options(schema, temperature, max_tokens, dropped)
            try:
                completion = await self._client.chat.completions.create(
                    model=self.settings.model, messages=cast(Any, messages), **options
                )
            except openai.APIStatusError as error:
                dropped.add(self._choose_parameter_to_drop(error, options))
            except openai.APITimeoutError:
                raise RequestFailedError(
                    f'no response within --timeout, {self.settings.timeout:g} s'
                ) from None
            except openai.APIConnectionError as error:
                raise self._build_connection_error(error) from None
            except openai.APIError, ValueError:
                raise InvalidResponseError('the response is not a chat completion') from None
            else:
                break
        # Only a success shows that the parameters, not the messages, caused the errors.
        self._unsupported_parameters |= dropped
        if 'response_format' in options:  # The schema itself would dominate the cache's size.
            options['response_format'] = options['response_format']['type']
        try:
            return Response(protocol.extract_text(completion), options)
        except RequestFailedError as error:
            raise RequestFailedError(self._redact(error)) from None

    def _build_options(
        self, schema: dict[str, Any] | None, temperature: float, max_tokens: int, dropped: set[str]
    ) -> dict[str, Any]:
        limit_parameter = 'max_completion_tokens' if 'max_tokens' in dropped else 'max_tokens'
        options: dict[str, Any] = {limit_parameter: max_tokens, 'temperature': temperature}
        if self.settings.reasoning_effort:
            options['reasoning_effort'] = self.settings.reasoning_effort
        if schema:
            json_schema = {'name': 'answer', 'strict': True, 'schema': schema}
            options['response_format'] = {'type': 'json_schema', 'json_schema': json_schema}
        return {name: value for name, value in options.items() if name not in dropped}

    def _choose_parameter_to_drop(self, error: Any, options: dict[str, Any]) -> str:
        """Return the parameter to omit from a retry, or raise if no retry can succeed."""
        message = self._redact(protocol.get_error_message(error))
        if protocol.is_billing_error(error):
            raise InputError(
                f'{self.address}: the account has no credit (HTTP {error.status_code}): {message}'
            ) from None
        if protocol.is_output_limit_error(error):
            raise TruncatedResponseError(has_text=False) from None
        parameter = protocol.find_rejected_parameter(error, options)
        if parameter is None:
            raise self._build_status_error(error, message) from None
        # Dropping it would bill the model's default effort, which the user chose to override.
        if parameter == 'reasoning_effort':
            raise InputError(
                f'{self.address} rejected --reasoning-effort {self.settings.reasoning_effort} '
                f'for the model {self.settings.model!r}: {message}'
            ) from None
        return parameter

    def _build_status_error(self, error: Any, message: str) -> Exception:
        status, model = error.status_code, self.settings.model
        if status == 401:
            # Servers echo part of a wrong key, so their message is omitted.
            cause = 'the key in OPENAI_API_KEY is wrong' if self._api_key else 'set OPENAI_API_KEY'
            return InputError(f'{self.address} rejected the request (HTTP 401): {cause}')
        if status == 404:
            return InputError(
                f'{self.address} has no model {model!r}, or is no API (404): {message}'
            )
        if status in (403, 405) or protocol.is_model_error(error, model):
            return InputError(
                f'{self.address} rejected the model {model!r} (HTTP {status}): {message}'
            )
        return RequestFailedError(f'HTTP {status}: {message}')

    def _build_connection_error(self, error: Exception) -> InputError:
        return InputError(f'cannot reach {self.address}: {self._redact(error.__cause__ or error)}')

    def _redact(self, message: object) -> str:
        text = str(message)
        for secret in self._secrets:
            text = text.replace(secret, '[key]')
        return ' '.join(''.join(c if c.isprintable() else ' ' for c in text[:300]).split())

    async def _throttle_request(self, request: Any) -> None:
        if request.method != 'POST':
            return
        while (delay := self._next_request_time - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        if self.settings.requests_per_minute:
            self._next_request_time = time.monotonic() + 60 / self.settings.requests_per_minute

    async def _handle_rate_limit(self, response: Any) -> None:
        if response.status_code != 429:
            return
        body = await response.aread()
        # A retry cannot fix a billing error.
        if any(f'"{name}"'.encode() in body for name in protocol.BILLING_ERRORS):
            response.headers['x-should-retry'] = 'false'
        backoff_seconds = 1.0
        for header, seconds_per_unit in (('retry-after', 1), ('retry-after-ms', 0.001)):
            with suppress(KeyError, ValueError):
                backoff_seconds = float(response.headers[header]) * seconds_per_unit
        self._next_request_time = max(
            self._next_request_time, time.monotonic() + min(MAX_BACKOFF_SECONDS, backoff_seconds)
        )
