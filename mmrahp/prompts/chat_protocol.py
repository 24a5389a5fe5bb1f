"""Parsing what differs among OpenAI-compatible servers: base URLs, responses and error bodies."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from mmrahp.prompts.response_cache import (
    InvalidResponseError,
    RequestFailedError,
    TruncatedResponseError,
)
from mmrahp.utils.errors import InputError

# Values of an error's `type` or `code`. OpenAI sends these with HTTP 429, like a rate limit.
BILLING_ERRORS = (
    'insufficient_quota',
    'credit_balance_exhausted',
    'billing_not_active',
    'organization_spend_limit_exceeded',
    'project_spend_limit_exceeded',
    'api_key_spend_limit_exceeded',
)
# OpenAI's HTTP 400 for a reasoning model that reaches the limit before any output.
_OUTPUT_LIMIT_MESSAGE = 'model output limit was reached'
_INVALID_REQUEST_STATUSES = (400, 422, 501)


class Endpoint(NamedTuple):
    """A parsed base URL.

    Attributes:
        base_url: The URL without its query, to which the openai client appends paths.
        address: The same without credentials, for messages.
        query: The parameters that every request carries.
        is_azure: Whether it is Azure's deployments API, which has its own paths and key header.
    """

    base_url: str
    address: str
    query: dict[str, str]
    is_azure: bool


def parse_endpoint(url: str) -> Endpoint:
    """Parse a base URL, or the full chat completions URL that Azure's portal shows."""
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ('http', 'https') and parts.hostname and parts.port != 0:
            query = dict(parse_qsl(parts.query))
            path = parts.path.rstrip('/').removesuffix('/chat/completions')
            is_azure = 'api-version' in query and (
                path in ('', '/openai') or '/deployments/' in path
            )
            if is_azure and not path:
                path = '/openai'
            address = f'{parts.scheme}://{parts.netloc.rpartition("@")[2]}{path}'
            return Endpoint(f'{parts.scheme}://{parts.netloc}{path}', address, query, is_azure)
    raise InputError('the base URL must look like http://localhost:8000/v1')


def get_error_message(error: Any) -> str:
    """Return the server's message from an ``APIStatusError``."""
    body = error.body if isinstance(error.body, dict) else {}
    return str(body.get('message') or body.get('detail') or error.body or error.message)


def is_billing_error(error: Any) -> bool:
    return error.status_code == 402 or error.code in BILLING_ERRORS or error.type in BILLING_ERRORS


def is_output_limit_error(error: Any) -> bool:
    return error.status_code == 400 and _OUTPUT_LIMIT_MESSAGE in get_error_message(error)


def is_model_error(error: Any, model: str) -> bool:
    """Whether the error reports an unknown model, with a status other than 404."""
    return error.status_code in (400, 422) and (
        model in get_error_message(error) or 'model' in f'{error.code} {error.param}'
    )


def find_rejected_parameter(error: Any, sent_parameters: Collection[str]) -> str | None:
    """Return the rejected parameter. A server without structured output may not name it."""
    if error.status_code not in _INVALID_REQUEST_STATUSES:
        return None
    message = f'{error.param} {get_error_message(error)}'
    for parameter, marker in (
        ('max_tokens', 'max_completion_tokens'),
        ('temperature', 'temperature'),
        ('reasoning_effort', 'reasoning_effort'),
        ('response_format', ''),
    ):
        if parameter in sent_parameters and marker in message:
            return parameter
    return None


def extract_text(completion: Any) -> str:
    """Return a completion's text without its reasoning.

    Raises:
        InvalidResponseError: It is malformed, empty, filtered or truncated.
        RequestFailedError: The model refused. A retry would be billed for the same refusal.
    """
    try:
        choice = completion.choices[0]
        finish_reason, content = choice.finish_reason, choice.message.content
        refusal = choice.message.refusal or _join_parts(content, 'refusal')
        text = content if isinstance(content, str) else _join_parts(content, 'text')
    except AttributeError, IndexError, KeyError, TypeError:
        raise InvalidResponseError('the response is not a chat completion') from None
    # Local servers leave the reasoning in the content. A chat template may supply the opening tag.
    text = text.rpartition('</think>')[2].partition('<think>')[0].strip()
    if refusal:
        raise RequestFailedError(f'the model refused: {refusal}')
    if finish_reason == 'length':
        raise TruncatedResponseError(has_text=bool(text))
    if finish_reason == 'content_filter':
        raise InvalidResponseError("the response was truncated by the server's content filter")
    if not text:
        raise InvalidResponseError('the response is empty')
    return text


def _join_parts(content: Any, part_type: str) -> str:
    """Concatenate a content list's parts of one type, as in ``{"type": "text", "text": ...}``."""
    parts = content if isinstance(content, list) else ()
    return ''.join(part[part_type] for part in parts if part.get('type') == part_type)
