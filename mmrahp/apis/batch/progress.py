"""Progress bars and messages on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(iterable: Iterable[Any], unit: str, **options: Any) -> tqdm:
    """Return a `tqdm` that also suits a log file, where only long runs show progress."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        iterable,
        unit=unit,
        delay=0 if is_terminal else 10,
        mininterval=0.1 if is_terminal else 10,
        bar_format=None if is_terminal else '{l_bar}{bar:10}{r_bar}\n',
        **options,
    )


def show_progress(results: Iterable[Any], done: list[bool], is_enabled: bool) -> Iterable[Any]:
    """Count ``results``, which are those of the images that are not ``done``."""
    is_hidden = not is_enabled or len(done) == 1
    return create_progress_bar(
        results, 'image', total=len(done), initial=sum(done), disable=is_hidden
    )


def print_message(message: str) -> None:
    if sys.stderr.isatty():
        tqdm.write(message, file=sys.stderr)  # Above the progress bar.
    else:
        print(message, file=sys.stderr)
