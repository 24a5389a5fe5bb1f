"""Tune CLIP on a directory with one subdirectory of images per class."""

import argparse
from pathlib import Path
from typing import Any

from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

from ..language.knowledge import DEFAULT_TEMPLATE
from . import options


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser('tune', help='tune on custom classes', description=__doc__)
    parser.add_argument(
        'directory', help='holds class directories, directly or in train/ and test/'
    )
    parser.add_argument('--out', type=Path, required=True, help='the checkpoint to write, a .pth')
    add_overwrite_argument(parser)
    parser.add_argument('--language', help='language data from `mmrahp-hpt describe`')
    parser.add_argument(
        '--template', default=DEFAULT_TEMPLATE, help='zero-shot prompt; "%(default)s" by default'
    )
    parser.add_argument('--seed', type=options.parse_seed, default=1, help='1 by default')
    options.add_training_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.out.suffix != '.pth':
        raise InputError(f'{args.out}: the name of a checkpoint must end in .pth')
    if not Path(args.directory).is_dir():
        raise InputError(f'{args.directory}: no such directory')
    cfg = options.load_training_config(args, 'base_to_new')
    guard = OutputGuard(args.overwrite, [cfg.get('load_from')])
    guard.check(args.out)

    from ..protocols.experiment import Experiment
    from ..protocols.tuning import configure_custom_datasets, tune_classifier

    configure_custom_datasets(cfg, args.directory, args.template, args.language)
    result = tune_classifier(Experiment(cfg, args.work_dir), args.seed, args.out, guard)
    options.finish_command(
        f'Accuracy on {result["images"]} test images: tuned {result["accuracy"]:.1f}%, '
        f'zero-shot {result["zero_shot"]:.1f}%. Wrote {args.out}'
    )
