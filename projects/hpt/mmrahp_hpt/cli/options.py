"""Arguments that several subcommands share."""

import argparse
import sys
from typing import Any

from mmrahp.engine.overrides import add_cfg_options_argument
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import is_stream
from mmrahp.utils.outputs import OutputGuard

from ..benchmarks import get_benchmark

MAX_SEED = 2**32 - 1


def parse_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is not a positive integer')
    return int(text)


def parse_seed(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > MAX_SEED:
        raise argparse.ArgumentTypeError(f'{text!r} is not an integer from 0 to {MAX_SEED}')
    return int(text)


def parse_seeds(text: str) -> list[int]:
    return list(dict.fromkeys(map(parse_seed, text.split(','))))


def parse_dataset(text: str) -> str:
    name = text.strip().lower()
    try:
        get_benchmark(name)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def parse_datasets(text: str) -> list[str]:
    return list(dict.fromkeys(map(parse_dataset, text.split(','))))


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--method',
        default='hpt',
        help='hpt (the default), hpt_paper, coop, cocoop, maple, clip, or a config file',
    )
    parser.add_argument(
        '--shots', type=parse_count, help='training images per class; 16 by default'
    )
    parser.add_argument('--epochs', type=parse_count, help="the method's schedule by default")
    parser.add_argument(
        '--test-images', type=parse_count, metavar='N', help='test on at most N images per class'
    )
    parser.add_argument(
        '--work-dir',
        default='work_dirs/hpt',
        help='the directory of runs, which are skipped or resumed; %(default)s by default',
    )
    add_cfg_options_argument(parser, 'optim_wrapper.optimizer.lr=0.001')


def load_training_config(args: argparse.Namespace, group: str) -> Any:
    """The config that the options of :func:`add_training_options` describe."""
    from ..settings import load_method_config

    cfg = load_method_config(args.method, group, dict(args.cfg_options))
    if args.test_images:
        cfg.test_dataloader.dataset.shots = args.test_images
    if args.shots and cfg.train_dataloader:
        cfg.train_dataloader.dataset.shots = args.shots
    if args.epochs and cfg.train_cfg:
        cfg.train_cfg.max_epochs = args.epochs
    return cfg


def finish_command(
    text: str, out: str | None = None, report: Any = None, guard: OutputGuard | None = None
) -> None:
    """On rank 0, print ``text`` and write ``report`` to ``out``; then leave the process group."""
    from mmengine.dist import is_main_process

    from mmrahp.engine.launch import leave_process_group

    if is_main_process():
        # A stream may be standard output, which then holds the JSON alone.
        print(text, file=sys.stderr if out and is_stream(out) else sys.stdout)
        if out:
            (guard or OutputGuard()).write_json(out, report)
    leave_process_group()
