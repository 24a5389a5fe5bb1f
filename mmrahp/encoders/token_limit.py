"""Detecting texts that an encoder would truncate. Truncated names would get equal scores."""

import logging
from collections.abc import Callable, Iterable

from mmrahp.utils.errors import InputError

logger = logging.getLogger(__name__)


def check_token_limit(
    texts: Iterable[str],
    tokenize: Callable[[str], list[int]],
    limit: int,
    encoder: str,
    truncate: bool = False,
) -> None:
    """Raise ``InputError`` for a text that the encoder would not read to its end.

    Args:
        tokenize: Returns a text's token ids with the special tokens; the last is the end token.
        limit: The encoder's context length, including the special tokens.
        encoder: The encoder's name, for messages.
        truncate: Log a warning instead. This is for descriptions, never for class names.
    """
    problems = []
    for text in texts:
        token_ids = tokenize(text)
        if len(token_ids) > limit:
            problem = f"has {len(token_ids)} tokens, and {encoder}'s token limit is {limit}"
        elif token_ids[-1] in token_ids[:-1]:
            problem = f"contains {encoder}'s end-of-text token"
        else:
            continue
        problems.append(f'the prompt {_abbreviate_text(text)!r} {problem}')
        if not truncate:
            raise InputError(f'{problems[0]}: shorten the name in it')
    if problems:
        logger.warning(f'truncating {len(problems):,} descriptions; for example, {problems[0]}')


def _abbreviate_text(text: str) -> str:
    return text if len(text) <= 160 else f'{text[:110]}...{text[-40:]}'
