"""The paper's three evaluation protocols."""

import argparse
from typing import Any

from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

from ..benchmarks import DATASETS, VARIANTS
from . import options

TRANSFER_PROTOCOLS = {
    'cross-dataset': ('train on ImageNet, test on ten other datasets', list(DATASETS)[1:]),
    'domain-generalization': ('train on ImageNet, test on its four variants', list(VARIANTS)),
}


def add_parser(subparsers: Any) -> None:
    parser = _add_protocol_parser(
        subparsers, 'base-to-new', 'train on half of the classes, test on each half'
    )
    parser.add_argument(
        '--dataset',
        type=options.parse_datasets,
        default=list(DATASETS),
        help=f'comma-separated names; by default all of {", ".join(DATASETS)}',
    )
    for protocol, (summary, targets) in TRANSFER_PROTOCOLS.items():
        parser = _add_protocol_parser(subparsers, protocol, summary)
        parser.add_argument(
            '--source', type=options.parse_dataset, default='imagenet', help='imagenet by default'
        )
        parser.add_argument(
            '--targets',
            type=options.parse_datasets,
            default=targets,
            help=f'comma-separated names; by default {", ".join(targets)}',
        )


def _add_protocol_parser(subparsers: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary)
    options.add_training_options(parser)
    parser.add_argument(
        '--seeds', type=options.parse_seeds, default='1,2,3', help='1,2,3 by default'
    )
    parser.add_argument('--out', metavar='FILE', help='write the results to this JSON file too')
    add_overwrite_argument(parser)
    parser.set_defaults(run=run, protocol=name)
    return parser


def run(args: argparse.Namespace) -> None:
    guard = OutputGuard(args.overwrite, [args.method])
    guard.check(args.out, ['.json'])
    is_transfer = args.protocol in TRANSFER_PROTOCOLS
    cfg = options.load_training_config(args, 'imagenet' if is_transfer else 'base_to_new')

    from ..protocols.base_to_new import format_base_to_new, run_base_to_new
    from ..protocols.experiment import Experiment
    from ..protocols.transfer import format_transfer, run_transfer

    experiment = Experiment(cfg, args.work_dir)
    if is_transfer:
        report = run_transfer(args.protocol, experiment, args.source, args.targets, args.seeds)
    else:
        report = run_base_to_new(experiment, args.dataset, args.seeds)
    table = format_transfer(report) if is_transfer else format_base_to_new(report)
    report['cfg_options'] = dict(args.cfg_options)
    options.finish_command(table, args.out, report, guard)
