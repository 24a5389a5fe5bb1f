"""``mmrahp evaluate``: score any system's predictions."""

import argparse
import json
from dataclasses import fields
from pathlib import Path

from mmrahp.cli.dataset_options import add_reader_options, get_reader_options
from mmrahp.utils.files import STANDARD_OUTPUT, atomic_write
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'evaluate',
        help='score predictions against the ground truth',
        description='Score predictions against the ground truth, in percent. A VOCABULARY is a '
        'comma-separated list, a text file with one class name per line, or a JSON list.',
    )
    add = parser.add_argument
    add(
        'ground_truth',
        type=Path,
        metavar='GROUND_TRUTH',
        help='JSON Lines, or any format of docs/datasets.md',
    )
    add('predictions', type=Path, metavar='PREDICTIONS', help='the same, with scores')
    add(
        '--predicates',
        metavar='VOCABULARY',
        help='the predicates that mR averages over (default: those of the ground truth)',
    )
    add(
        '--novel',
        metavar='VOCABULARY',
        help='the novel predicates, or a split: vg150-rare, vg150-ovsgtr, oiv6, vrd',
    )
    add('--novel-objects', metavar='VOCABULARY', help='the novel objects, or vg150-ovsgtr')
    add(
        '--task',
        type=str.lower,
        choices=('predcls', 'sgcls', 'sgdet'),
        help='default: inferred from the predicted objects; predcls uses the ground-truth boxes',
    )
    add('--open-images', action='store_true', help="add Open Images' wmAP and score")
    add_zero_shot = parser.add_mutually_exclusive_group().add_argument
    add_zero_shot(
        '--train', metavar='DATASET', help='add zR, on the triplets that this training set lacks'
    )
    add_zero_shot('--zero-shot', metavar='JSON', help='add zR, on the triplets of this list')
    add('--objects', metavar='VOCABULARY', help='the object classes in id order, for a list of ids')
    add('--per-predicate', action='store_true', help='also print the per-predicate results')
    add('--plot', type=Path, metavar='FILE', help="plot each predicate's R@50 (.png, .svg, .pdf)")
    add('--json', action='store_true', help='print JSON instead of the table')
    add_overwrite_argument(parser)
    add_reader_options(parser, without=('objects', 'predicates'))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from mmrahp.evaluation.files import Protocol, evaluate_files
    from mmrahp.evaluation.report import get_plot_format

    args.reader_options = get_reader_options(args)
    options = {field.name: getattr(args, field.name) for field in fields(Protocol)}
    guard = OutputGuard(args.overwrite, [args.ground_truth, args.predictions, *options.values()])
    if args.plot:
        get_plot_format(args.plot)
        guard.check(args.plot)
    report = evaluate_files(args.ground_truth, args.predictions, Protocol(**options))
    text = f'{report}\n\n{report.format_predicate_table()}' if args.per_predicate else str(report)
    if args.json:
        text = json.dumps(report.to_dict(), indent=2, ensure_ascii=False)
    with atomic_write(STANDARD_OUTPUT) as file:
        print(text, file=file)
    if args.plot:
        with guard.track(args.plot):
            report.save_plot(args.plot)
