"""`mmrahp search`: rank images by a triplet."""

import argparse
from pathlib import Path

from mmrahp.cli.index import add_search_model_arguments, report_skipped_image
from mmrahp.cli.predict import parse_positive_integer, parse_score
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import STANDARD_OUTPUT, get_base_directory
from mmrahp.utils.output_records import read_record
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES, OutputGuard, add_overwrite_argument

_SHEET_SUFFIXES = ('.jpg', '.jpeg', '.png')


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'search',
        help='rank images by a triplet, such as "person, riding, horse"',
        description='Write one line of JSON for each of the best images, best first: its matching '
        'triplets, and the best one\'s "score".',
        epilog='Exit status: 0 on success, 1 if some images were skipped, 2 on an error.',
    )
    parser.add_argument(
        'query', metavar='QUERY', help='"SUBJECT, PREDICATE, OBJECT" in any words; * is any name'
    )
    parser.add_argument(
        'inputs', nargs='+', type=Path, metavar='INPUT', help='an image, a directory or an index'
    )
    parser.add_argument(
        '--top',
        type=parse_positive_integer,
        default=10,
        metavar='N',
        help='keep the best N images (default: 10)',
    )
    parser.add_argument(
        '--threshold',
        type=parse_score,
        default=0.0,
        metavar='T',
        help='keep images that score at least T (0..1)',
    )
    parser.add_argument(
        '--shortlist',
        type=parse_positive_integer,
        metavar='COUNT',
        help="score COUNT of an index's images with the model (default: 2 N + 5)",
    )
    parser.add_argument(
        '--out', type=Path, default=STANDARD_OUTPUT, metavar='FILE', help='default: standard output'
    )
    parser.add_argument(
        '--draw', type=Path, metavar='FILE', help='draw a contact sheet of the hits (.jpg or .png)'
    )
    add_overwrite_argument(parser)
    add_search_model_arguments(parser, "an index's own, or siglip_corpus")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from mmrahp.apis.model_names import get_checkpoint_path
    from mmrahp.apis.search import Query, search_images
    from mmrahp.apis.search.extraction import list_image_files
    from mmrahp.apis.search.storage import FILENAME, is_index
    from mmrahp.structures.jsonl import serialize_graph
    from mmrahp.visualization.contact_sheet import draw_contact_sheet
    from mmrahp.visualization.rendering import save_visualization

    query = Query.parse(args.query)
    indexes = list(filter(is_index, args.inputs))
    images = list_image_files([path for path in args.inputs if path not in indexes])
    if args.draw and args.draw.resolve() == args.out.resolve():
        raise InputError(f'{args.draw}: is both --out and --draw')
    if args.draw and args.draw not in args.inputs and read_record(args.draw):
        # An earlier search's contact sheet in an input directory is not one of its images.
        images = [path for path in images if path.resolve() != args.draw.resolve()]
    inputs = [*images, *(index / FILENAME for index in indexes), get_checkpoint_path(args.model)]
    guard = OutputGuard(args.overwrite, inputs)
    guard.check(args.out, JSON_LINES_SUFFIXES)
    guard.check(args.draw, _SHEET_SUFFIXES)
    failures = []

    def skip_image(cause: str) -> None:
        failures.append(cause)
        report_skipped_image(cause)

    hits = search_images(
        query,
        indexes + images,
        args.top,
        args.threshold,
        model=args.model,
        device=args.device,
        shortlist=args.shortlist,
        on_error=skip_image,
    )
    if not indexes and len(failures) == len(images):
        raise InputError(f'{args.inputs[0]}: no image could be read')
    guard.add_inputs(hit.image for hit in hits)  # An index's images are inputs too.
    guard.check(args.draw)
    with guard.open(args.out) as file:
        file.writelines(serialize_graph(hit, get_base_directory(args.out)) for hit in hits)
    if args.draw:
        sheet = draw_contact_sheet(hits, str(query))
        with guard.open(args.draw, 'wb') as file:
            if args.draw.suffix.lower() == '.png':
                sheet.save(file, 'PNG')
            else:
                save_visualization(sheet, file)
    return 1 if failures else 0
