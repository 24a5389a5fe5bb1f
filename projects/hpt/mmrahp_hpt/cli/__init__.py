"""The ``mmrahp-hpt`` command. Each subcommand imports torch only when it runs."""

import argparse
from collections.abc import Sequence

from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.imports import add_import_argument

from . import attention, classify, describe, protocols, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser('mmrahp-hpt', description='Prompt tuning of CLIP.')
    subparsers = parser.add_subparsers(required=True, metavar='COMMAND')
    for command in (tune, classify, describe, protocols, attention):
        command.add_parser(subparsers)
    for name in subparsers.choices.keys() - {'describe'}:  # It builds no model.
        add_import_argument(subparsers.choices[name])
    args = parser.parse_args(argv)
    with exit_on_input_error('mmrahp-hpt'):
        return args.run(args) or 0
