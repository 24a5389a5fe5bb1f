"""Inspect and stream JSON files that are too large to decode at once."""

import codecs
import json
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mmrahp.utils.errors import InputError

CHUNK_SIZE = 1 << 22

_HEAD_SIZE = 1 << 20
_TOKEN_CONTEXT = 256
_WHITESPACE = re.compile(r'[ \t\r\n]*')
_DECODER = json.JSONDecoder()


def read_head(path: Path) -> bytes:
    """Return the file's first megabyte, without a byte-order mark or leading whitespace."""
    try:
        with path.open('rb') as file:
            return file.read(_HEAD_SIZE).removeprefix(codecs.BOM_UTF8).lstrip()
    except OSError as error:
        raise InputError(f'{path}: {error.strerror}') from error


def search_file(path: Path, pattern: bytes) -> bytes | None:
    """Return the first match of a regular expression in a file, without loading the file."""
    if not path.stat().st_size:
        return None
    with path.open('rb') as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        match = re.search(pattern, content)
        return match[0] if match else None


def iter_json_items(path: Path) -> Iterator[tuple[int | str, Any]]:
    """Yield (index, value) of a top-level array, or (key, value) of a top-level object.

    Only one value is in memory at a time; a decoded document takes several times its file's size.
    """
    try:
        with path.open(encoding='utf-8-sig') as file:
            stream = _JsonStream(file, path)
            closing = ']' if stream.read_delimiter('[{') == '[' else '}'
            index = 0
            delimiter = stream.read_delimiter(closing) if stream.peek() == closing else ','
            while delimiter == ',':
                key = index
                if closing == '}':
                    key = stream.read_value()
                    stream.read_delimiter(':')
                yield key, stream.read_value()
                index += 1
                delimiter = stream.read_delimiter(f',{closing}')
            if stream.peek():
                raise stream.build_error('unexpected content after the document', stream.offset)
    except OSError as error:
        raise InputError(f'{path}: {error.strerror}') from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: not UTF-8 text; save it as UTF-8') from error


class _JsonStream:
    """A sliding buffer over a text file, from which JSON values are decoded one at a time."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path = file, path
        self.buffer, self.offset, self.first_line = '', 0, 1

    def peek(self) -> str:
        """Skip whitespace and return the next character; '' at the end of the file."""
        while True:
            self.offset = _WHITESPACE.match(self.buffer, self.offset).end()  # type: ignore[union-attr]
            if self.offset < len(self.buffer) or not self._extend_buffer():
                return self.buffer[self.offset : self.offset + 1]

    def read_delimiter(self, allowed: str) -> str:
        character = self.peek()
        if not character or character not in allowed:
            raise self.build_error(f'expected {" or ".join(map(repr, allowed))}', self.offset)
        self.offset += 1
        return character

    def read_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                is_truncated = self._is_near_end(error.pos) or error.msg.startswith('Unterminated')
                if not (is_truncated and self._extend_buffer()):
                    raise self.build_error(error.msg, error.pos) from error
            except RecursionError as error:
                raise self.build_error('nested too deeply', self.offset) from error
            else:
                # A number that the buffer's end truncates decodes without an error.
                if not (self._is_near_end(end) and self._extend_buffer()):
                    self.offset = end
                    return value

    def build_error(self, cause: str, offset: int) -> InputError:
        line = self.first_line + self.buffer.count('\n', 0, offset)
        return InputError(f'{self.path}, line {line}: not valid JSON: {cause}')

    def _is_near_end(self, offset: int) -> bool:
        return offset > len(self.buffer) - _TOKEN_CONTEXT

    def _extend_buffer(self) -> bool:
        # Growing geometrically keeps the repeated decoding of one long value linear.
        chunk = self.file.read(max(CHUNK_SIZE, 3 * (len(self.buffer) - self.offset)))
        if chunk:
            self.first_line += self.buffer.count('\n', 0, self.offset)
            self.buffer, self.offset = self.buffer[self.offset :] + chunk, 0
        return bool(chunk)
