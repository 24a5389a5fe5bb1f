"""The ``mmrahp`` command. Each subcommand imports its heavy dependencies only when it runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from mmrahp import __version__
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.files import STANDARD_OUTPUT, name_write_errors

COMMANDS = (
    'predict',
    'index',
    'search',
    'evaluate',
    'convert',
    'check',
    'prompts',
    'serve',
    'export',
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser('mmrahp', description='Open-vocabulary scene graphs.')
    parser.add_argument('--version', action='version', version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar='COMMAND')
    for command in COMMANDS:
        import_module(f'{__name__}.{command}').add_parser(subparsers)
    _hide_gpus_for_cpu_device(argv)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding='utf-8')  # JSON is UTF-8, whatever the locale.
    with exit_on_input_error('mmrahp'):
        status = args.run(args) or 0
        with name_write_errors(STANDARD_OUTPUT):
            sys.stdout.flush()
        return status


def _hide_gpus_for_cpu_device(argv: Sequence[str] | None) -> None:
    """Apply ``--device cpu`` before parsing, since ``--import`` may initialize CUDA."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument('--device', nargs='?')
    if parser.parse_known_args(argv)[0].device == 'cpu':
        os.environ['CUDA_VISIBLE_DEVICES'] = '-1'
