"""``mmrahp convert``: from the dataset formats to JSON Lines, CSV, GraphML, VG150 or COCO."""

import argparse
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from mmrahp.cli.dataset_options import add_dataset_options, get_reader_options, open_dataset
from mmrahp.cli.filter_options import add_filter_options, list_filter_texts, read_filter_options
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import STANDARD_OUTPUT, is_stream
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

if TYPE_CHECKING:
    from mmrahp.datasets.formats.base import Reader
    from mmrahp.datasets.table import AnnotationTable
    from mmrahp.structures.graph import SceneGraph
    from mmrahp.structures.output_formats import Encoder

_DATASET_FORMATS = ('vg150', 'coco')


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'convert',
        help='convert or filter a dataset or predictions',
        description='Convert a dataset or predictions to JSON Lines, CSV, GraphML, the VG150 '
        'layout or COCO with relations.',
    )
    add = parser.add_argument
    formats = 'jsonl', 'csv', 'graphml', *_DATASET_FORMATS
    add(
        '--to', choices=formats, help='default: csv or graphml if --out has that suffix, else jsonl'
    )
    add('--out', type=Path, help='a file; for vg150 a directory (default: standard output)')
    add('--test', type=Path, metavar='DATASET', help='for vg150: the images to flag as test')
    add(
        '--write-names', action='store_true', help='put objects.txt and predicates.txt beside --out'
    )
    add('--skip-bad', action='store_true', help='skip invalid entries')
    add_overwrite_argument(parser)
    add_filter_options(parser)
    add_dataset_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from mmrahp.datasets.formats import writers
    from mmrahp.datasets.formats.json_lines import JsonLinesReader
    from mmrahp.structures.jsonl import read_numbered_graphs
    from mmrahp.structures.output_formats import create_encoder

    if args.test and args.to != 'vg150':
        raise InputError('--test applies only to --to vg150')
    filter_texts = list_filter_texts(args)
    if filter_texts and args.to in _DATASET_FORMATS:
        raise InputError(f'filters do not apply to --to {args.to}; filter to JSON Lines first')
    out = _resolve_output_path(args)
    encoder = create_encoder(out, args.to)
    readers = [open_dataset(args, path) for path in (args.dataset, args.test) if path]
    guard = OutputGuard(args.overwrite, [*(reader.path for reader in readers), *filter_texts])
    if args.to == 'vg150':
        writers.check_vg150_directory(out, guard)
    else:
        guard.check(out, ['.json'] if args.to == 'coco' else encoder.SUFFIXES)

    # An annotation table has no frames, tracks or predicate scores, so predictions are streamed.
    needs_table = args.write_names or get_reader_options(args).keys() - {'format'}
    needs_table = needs_table or args.to in _DATASET_FORMATS
    is_json_lines = isinstance(readers[0], JsonLinesReader)
    is_video = is_json_lines and _has_video_frames(readers[0].path)
    if (
        is_json_lines
        and not needs_table
        and (is_video or filter_texts or not encoder.is_json_lines)
    ):
        lines = read_numbered_graphs(args.dataset, _report_skipped if args.skip_bad else None)
        _write_graphs((graph for _, graph in lines), encoder, args, guard)
        return

    table, *test_tables = (_read_table(reader, args.skip_bad) for reader in readers)
    if is_video:
        cause = 'a dataset format, a dataset option or --write-names'
        print(f'warning: {cause} drops frame, time, shot and track_id', file=sys.stderr)
    if not len(table.relations) and (args.exclude or args.predicates or args.objects):
        print(f'warning: {args.dataset}: no relation is left in this vocabulary', file=sys.stderr)
    negative_count = sum(len(part.negative_relations) for part in (table, *test_tables))
    if args.to in _DATASET_FORMATS:
        _report_dropped_negatives(negative_count, args.to)
    guard.add_inputs(path for reader in readers for path in reader.input_paths)
    class_lists = _format_class_lists(table, out.parent) if args.write_names else {}
    for path in class_lists:
        guard.check(path)

    if args.to == 'vg150':
        writers.write_vg150(table, test_tables[0] if test_tables else None, out, guard)
    elif args.to == 'coco':
        writers.write_coco(table, out, guard)
    else:
        _write_graphs((item.to_graph(table.vocabulary) for item in table), encoder, args, guard)
    for path, text in class_lists.items():
        with guard.open(path) as file:
            file.write(text)


def _has_video_frames(path: Path) -> bool:
    """Whether the first valid line is a video frame's. A pipe can be read only once."""
    from mmrahp.structures.jsonl import read_numbered_graphs

    lines = read_numbered_graphs(path, on_error=lambda _: None) if path.is_file() else ()
    return any({'frame', 'time', 'shot'} <= graph.extra.keys() for _, graph in islice(lines, 1))


def _write_graphs(
    graphs: Iterable[SceneGraph], encoder: Encoder, args: argparse.Namespace, guard: OutputGuard
) -> None:
    from mmrahp.structures.output_formats import encode_graphs

    if list_filter_texts(args):
        from mmrahp.apis.filtering import RelationFilter

        graphs = map(RelationFilter(*read_filter_options(args)).apply, graphs)
    with guard.open(encoder.path, 'wb') as file:
        file.writelines(map(str.encode, encode_graphs(encoder, graphs)))
    _report_dropped_negatives(encoder.dropped_negative_count, args.to or encoder.SUFFIXES[0][1:])


def _report_dropped_negatives(count: int, format_name: str) -> None:
    if count:
        message = f'--to {format_name} cannot store negative_relations; dropped {count:,}'
        print(f'warning: {message}', file=sys.stderr)


def _report_skipped(error: InputError) -> None:
    print(f'skipped: {error}', file=sys.stderr)


def _resolve_output_path(args: argparse.Namespace) -> Path:
    from mmrahp.datasets.formats import coco

    if args.out is None and args.to in _DATASET_FORMATS:
        raise InputError('this conversion writes files, so it needs --out')
    out = args.out or Path(STANDARD_OUTPUT)
    if is_stream(out):
        if args.write_names:
            raise InputError('--write-names needs --out FILE, to write the class lists beside it')
    elif args.to == 'coco' and (out.is_dir() or not (out.suffix or out.exists())):
        return out / coco.FILE_NAME
    return out


def _read_table(reader: Reader, skip_bad: bool) -> AnnotationTable:
    from mmrahp.datasets.validation import ValidationReport, format_findings

    report = ValidationReport()
    table = reader.read(report)
    if not skip_bad or not len(table):
        report.raise_errors()
    if not len(table):
        raise InputError(f'{reader.path}: holds no images')
    for prefix, findings in (('skipped', report.errors), ('warning', report.warnings)):
        if findings:
            print(f'{prefix}: {format_findings(findings)}', file=sys.stderr)
    return table


def _format_class_lists(table: AnnotationTable, directory: Path) -> dict[Path, str]:
    """Return each class list's text by path, omitting files that already hold those names."""
    from mmrahp.structures.names import format_names, read_names

    names_by_file = {
        'objects.txt': table.vocabulary.objects,
        'predicates.txt': table.vocabulary.predicates,
    }
    texts = {}
    for file_name, names in names_by_file.items():
        path = directory / file_name
        with suppress(InputError):
            if path.is_file() and read_names(path) == list(names):
                continue
        texts[path] = format_names(names)
    return texts
