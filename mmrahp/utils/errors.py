"""Errors that invalid input causes, and how a command reports them."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An invalid file, name or option. The message is one line that names it and the cause."""


@contextmanager
def exit_on_input_error(program: str) -> Iterator[None]:
    """On an ``InputError`` or ``OSError``, print one line without a traceback, and exit."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The consumer, such as `head`, closed the pipe.
        _drain_standard_output()
        sys.exit(141)
    except (InputError, OSError) as error:
        _drain_standard_output()
        print(f'{program}: error: {_format_error(error)}', file=sys.stderr)
        sys.exit(2)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f'{error.filename}: {error.strerror}'
    # torch raises a data-loading worker's error again, with its traceback as the message.
    in_worker = re.fullmatch(
        r'(?s)Caught (\w+) in DataLoader worker.*\n[\w.]*\1: (.*)\n', str(error)
    )
    return in_worker[2] if in_worker else str(error)


def _drain_standard_output() -> None:
    """Flush or discard buffered output, so that Python reports no second error at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
