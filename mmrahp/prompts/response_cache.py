"""The append-only cache of valid LLM responses, so that no request is billed twice."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_cache_dir, is_stream, name_write_errors

FORMAT_VERSION = 1


class InvalidResponseError(ValueError):
    """The response is unusable. A retry may succeed."""


class TruncatedResponseError(InvalidResponseError):
    """The response reached the token limit. ``has_text`` is False if reasoning consumed it all."""

    def __init__(self, has_text: bool) -> None:
        super().__init__('the response was truncated at the token limit')
        self.has_text = has_text


class RequestFailedError(Exception):
    """The server rejected this request, or failed all its retries. Others may succeed."""


class Response(NamedTuple):
    """A response's text, and the request's parameters other than the model and the messages.

    ``parameters`` is None for a cache entry that does not record them.
    """

    text: str
    parameters: dict[str, Any] | None


def get_response_cache_path(output_path: str | Path) -> Path:
    """The cache file: beside ``output_path``, or in the cache directory for a stream."""
    if is_stream(output_path):
        return get_cache_dir() / 'stream.answers.jsonl'
    return Path(f'{output_path}.answers.jsonl')


def read_response_cache(path: Path | None) -> dict[str, Response]:
    """Return the responses by request key, skipping partially written lines."""
    responses: dict[str, Response] = {}
    if path is None or not path.exists():
        return responses
    with path.open('rb') as file:
        for line_number, line in enumerate(file, start=1):
            try:
                entry = json.loads(line)
                version, key, text = entry['version'], entry['key'], entry['reply']
            except ValueError, KeyError, TypeError:
                continue
            if version != FORMAT_VERSION:
                raise InputError(
                    f'{path}, line {line_number}: written by another version of mmrahp'
                )
            parameters = entry.get('parameters')
            responses[str(key)] = Response(
                str(text), parameters if isinstance(parameters, dict) else None
            )
    return responses


@contextmanager
def open_response_cache(path: Path | None) -> Iterator[Callable[[str, Response], None]]:
    """Lock the cache file, and yield a function that appends and flushes one response."""
    if path is None:
        yield lambda key, response: None
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_name(f'.{path.name}.lock')).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f'{path}: another run is using this response cache') from error
    with lock, name_write_errors(path), path.open('ab+') as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b'\n':
                file.write(b'\n')

        def append(key: str, response: Response) -> None:
            entry = {
                'version': FORMAT_VERSION,
                'key': key,
                'reply': response.text,
                'parameters': response.parameters,
            }
            file.write(json.dumps(entry).encode() + b'\n')
            file.flush()

        yield append
