"""``mmrahp check``: describe a dataset, and list its problems."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mmrahp.cli.dataset_options import add_dataset_options, open_dataset
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

if TYPE_CHECKING:
    from mmrahp.datasets.table import AnnotationTable

_MAX_LISTED_FINDINGS = 50


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'check',
        help='describe a dataset and list its problems',
        description='Describe a dataset and list its problems. The exit status is 1 if it has any.',
    )
    add = parser.add_argument
    add('--draw', type=Path, metavar='DIR', help='draw sample images with their annotations')
    add('--samples', type=int, default=8, metavar='N', help='number of images to draw (default: 8)')
    add('--no-photos', action='store_true', help='check the annotations only')
    add(
        '--all',
        action='store_true',
        help=f'list every problem, not {_MAX_LISTED_FINDINGS} of each severity',
    )
    add_overwrite_argument(parser)
    add_dataset_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from mmrahp.datasets.summary import summarize_dataset
    from mmrahp.datasets.validation import ValidationReport, check_images
    from mmrahp.structures.photos import decode_image

    reader, report = open_dataset(args, args.dataset), ValidationReport()
    table = reader.read(report)
    print(f'{reader.path} ({reader.TITLE})')
    is_detection_dataset = reader.BOXES_ONLY and len(table.boxes) > 0
    if report.errors:
        print('Entries with errors are not counted.')
    elif not len(table.relations) and not is_detection_dataset:
        report.errors.append(f'{reader.path}: holds no relation')
    print(summarize_dataset(table), flush=True)

    guard = OutputGuard(args.overwrite, _list_paths(table) if args.draw else ())
    samples = _select_samples(table, args.samples, args.draw) if args.draw else {}
    for path in samples.values():
        guard.check(path)

    if not args.no_photos and len(table) and not any(map(os.path.isfile, _list_paths(table))):
        report.errors.append(
            f'{reader.path}: none of its {len(table):,} images exists, such as '
            f'{table.get_image_path(0)}; set their directory with --images'
            f'{reader.describe_layout()}'
        )
    elif not args.no_photos:
        # Only decoding detects a truncated file; `min_side` makes it several times faster.
        def read_decoded_size(path: str) -> tuple[int, int]:
            return decode_image(path, min_side=64).size

        check_images(table, str(reader.path), range(len(table)), read_decoded_size, report)
    if args.draw:
        print(f'\n{_draw_samples(table, samples, guard)} sample visualizations in {args.draw}')

    for title, findings in (
        ('Warnings, which training accepts', report.warnings),
        ('Errors, which stop training', report.errors),
    ):
        if findings:
            listed_findings = findings if args.all else findings[:_MAX_LISTED_FINDINGS]
            print(f'\n{title}: {len(findings):,}', *listed_findings, sep='\n  ')
            if len(listed_findings) < len(findings):
                print(f'  ... and {len(findings) - len(listed_findings):,} more; --all lists them')
    if not (report.errors or report.warnings):
        print('\nNo problems.')
    return int(bool(report.errors or report.warnings))


def _list_paths(table: AnnotationTable) -> Iterator[str]:
    return map(table.get_image_path, range(len(table)))


def _select_samples(table: AnnotationTable, count: int, directory: Path) -> dict[int, Path]:
    """Return output paths by row, for annotated images evenly spaced over the dataset."""
    rows = (
        table.get_relation_counts() if len(table.relations) else table.get_box_counts()
    ).nonzero()[0]
    count = min(count, len(rows))
    selected = (int(rows[sample * len(rows) // count]) for sample in range(count))
    return {
        row: directory / f'{row}-{Path(table.get_image_path(row)).stem}.graph.jpg'
        for row in selected
    }


def _draw_samples(table: AnnotationTable, samples: dict[int, Path], guard: OutputGuard) -> int:
    """Return how many of the ``samples`` could be drawn."""
    from mmrahp.visualization.rendering import draw_graph, save_visualization

    drawn_count = 0
    for row, path in samples.items():
        annotation = table[row]
        try:
            visualization = draw_graph(annotation.image, annotation.to_graph(table.vocabulary))
        except InputError:  # `check_images` reports unreadable images.
            continue
        with guard.open(path, 'wb') as file:
            save_visualization(visualization, file)
        drawn_count += 1
    return drawn_count
