"""The options with which ``predict`` and ``convert`` filter relations."""

import argparse

_ROLES = ('subject', 'predicate', 'object')


def add_filter_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group('filters')
    for role in _ROLES:
        group.add_argument(
            f'--filter-{role}',
            action='append',
            metavar='V',
            help=f'keep only the relations whose {role} is one of these names',
        )


def list_filter_texts(args: argparse.Namespace) -> list[str]:
    """Return the options' values, each of which may name an input file."""
    return [text for role in _ROLES for text in getattr(args, f'filter_{role}') or ()]


def read_filter_options(args: argparse.Namespace) -> list[list[str] | None]:
    """Return the subjects, the predicates and the objects; None matches any name."""
    from mmrahp.structures.names import read_names

    options = (getattr(args, f'filter_{role}') for role in _ROLES)
    return [texts and [name for text in texts for name in read_names(text)] for texts in options]
