"""LLM settings. They are separate from the client, so that ``--help`` starts quickly."""

import argparse
import math
import os
from dataclasses import dataclass, field, fields

from mmrahp.utils.errors import InputError

MAX_CONCURRENCY = 256
# The range of a response's token limit when `max_tokens` is None.
INITIAL_TOKEN_LIMIT, MAX_TOKEN_LIMIT = 1024, 32_768


@dataclass(frozen=True)
class LLMSettings:
    """Settings for any OpenAI-compatible server. The key is read from ``$OPENAI_API_KEY`` alone.

    Attributes:
        max_tokens: A fixed limit on a response's tokens, reasoning included. With None, it
            doubles from ``INITIAL_TOKEN_LIMIT`` to ``MAX_TOKEN_LIMIT`` on truncation.
        concurrency: The maximum number of concurrent requests.
        requests_per_minute: The rate limit; with 0, only the server's 429s limit the rate.
        timeout: Seconds to wait for one response.
        retries: The maximum number of retries after a 429, a 5xx or a timeout.
        attempts: The maximum number of attempts at a request whose responses are invalid.
        reasoning_effort: Sent as given, such as ``'low'``; None leaves the model's default.
    """

    model: str = field(default_factory=lambda: os.environ.get('OPENAI_MODEL', ''))
    base_url: str = field(default_factory=lambda: os.environ.get('OPENAI_BASE_URL', ''), repr=False)
    temperature: float = 0.0
    max_tokens: int | None = None
    concurrency: int = 8
    requests_per_minute: float = 0.0
    timeout: float = 120.0
    retries: int = 8
    attempts: int = 3
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        for name, minimum, maximum in (
            ('temperature', 0, 2),
            ('max_tokens', 1, math.inf),
            ('concurrency', 1, MAX_CONCURRENCY),
            ('requests_per_minute', 0, math.inf),
            ('timeout', 0.01, 86_400),
            ('retries', 0, 100),
            ('attempts', 1, 100),
        ):
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise InputError(f'{name} must be from {minimum} to {maximum}, not {value}')

    @classmethod
    def add_arguments(
        cls,
        parser: argparse.ArgumentParser,
        model_help: str = 'the name of the LLM (default: $OPENAI_MODEL)',
    ) -> None:
        """Add an option for each setting. Change a default with ``parser.set_defaults``."""
        group = parser.add_argument_group('LLM', 'The key is read from $OPENAI_API_KEY.')
        group.add_argument('--model', help=model_help)
        group.add_argument(
            '--base-url',
            metavar='URL',
            help='such as http://localhost:8000/v1 (default: $OPENAI_BASE_URL, else OpenAI)',
        )
        group.add_argument(
            '--max-tokens',
            type=int,
            metavar='N',
            help=f"a fixed limit on a response's tokens, reasoning included (default: "
            f'{INITIAL_TOKEN_LIMIT}, doubled up to {MAX_TOKEN_LIMIT} on truncation)',
        )
        group.add_argument(
            '--reasoning-effort',
            type=str.lower,
            metavar='LEVEL',
            help='for a reasoning model: none, minimal, low, medium, high, ... (default: not sent)',
        )
        for name, help_text in (
            ('temperature', 'sampling temperature'),
            ('concurrency', 'maximum concurrent requests'),
            ('requests_per_minute', 'rate limit; 0 for none'),
            ('timeout', 'seconds to wait for a response'),
            ('retries', 'retries after a 429, a 5xx or a timeout'),
            ('attempts', 'attempts at a request whose responses are invalid'),
        ):
            default = getattr(cls, name)
            group.add_argument(
                '--' + name.replace('_', '-'),
                type=type(default),
                default=default,
                metavar='N',
                help=f'{help_text} (default: %(default)s)',
            )

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> LLMSettings:
        values = {setting.name: getattr(args, setting.name) for setting in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})
