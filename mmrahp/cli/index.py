"""`mmrahp index`: store the features of images, for `mmrahp search`."""

import argparse
import sys
from pathlib import Path

from mmrahp.utils.imports import add_import_argument


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'index',
        help='store the features of images, for fast searches',
        description="Store each image's features, which serve any later query. A rerun adds what "
        'is new or changed, and so continues an interrupted run.',
        epilog='Exit status: 0 on success, 1 if some images were skipped, 2 on an error.',
    )
    parser.add_argument(
        'inputs', nargs='+', type=Path, metavar='INPUT', help='an image or a directory'
    )
    parser.add_argument(
        '--out', type=Path, required=True, metavar='DIRECTORY', help='the index to create or update'
    )
    parser.add_argument(
        '--prune', action='store_true', help='also remove missing files that are not under an INPUT'
    )
    parser.add_argument(
        '--overwrite', action='store_true', help='replace an index of another model or format'
    )
    add_search_model_arguments(parser, 'siglip_corpus')
    parser.set_defaults(run=run)


def add_search_model_arguments(parser: argparse.ArgumentParser, default_help: str) -> None:
    parser.add_argument(
        '--model', metavar='M', help=f'a checkpoint or a builtin model (default: {default_help})'
    )
    parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU if any)')
    add_import_argument(parser)


def report_skipped_image(cause: str) -> None:
    from mmrahp.apis.batch.progress import print_message

    print_message(f'mmrahp: skipped {cause}')


def run(args: argparse.Namespace) -> int:
    from mmrahp.apis.batch.ranks import Ranks
    from mmrahp.apis.search import build_index

    report = build_index(
        args.inputs,
        args.out,
        model=args.model,
        device=args.device,
        overwrite=args.overwrite,
        prune=args.prune,
        on_error=report_skipped_image,
    )
    if Ranks().rank:
        return 0
    print(
        f'mmrahp: {args.out} holds {report.total_count:,} images ({report.extracted_count:,} '
        f'extracted, {report.reused_count:,} reused, {report.unchanged_count:,} unchanged, '
        f'{report.removed_count:,} removed, {len(report.failures):,} skipped)',
        file=sys.stderr,
    )
    return 1 if report.failures else 0
