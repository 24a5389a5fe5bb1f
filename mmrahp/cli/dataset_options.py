"""The options with which ``convert``, ``check`` and ``evaluate`` read a dataset."""

import argparse
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrahp.utils.imports import add_import_argument

if TYPE_CHECKING:
    from mmrahp.datasets.formats.base import Reader

# The reader attribute that each flag sets, its metavar and its help.
_READER_FLAGS = {
    '--from': ('format', 'FORMAT', 'see docs/datasets.md (default: detected from the file)'),
    '--images': ('image_dir', 'DIR', 'the image directory'),
    '--objects': ('objects', 'VOCABULARY', 'the object names, for formats without a class list'),
    '--predicates': ('predicates', 'VOCABULARY', 'the predicate names, likewise'),
    '--exclude': ('exclude', 'VOCABULARY', 'predicates to exclude'),
    '--only': ('only', 'FILE', 'keep only the images listed there, one per line'),
    '--sizes': (
        'sizes',
        'FILE|WxH',
        'sizes that the annotations omit: {"a.jpg": {"width": 640, "height": 480}}, or 640x480 '
        'for all (default: open the images)',
    ),
    '--subset': ('subset', '{train,val,test}', 'for formats with a split (default: all images)'),
    '--split-key': ('split_key', 'ARRAY', 'VG150: the array that flags the test images'),
    '--classes': ('classes', 'CSV', "Open Images CSV: the objects' codes and names"),
    '--relationships': ('relationships', 'CSV', 'Open Images CSV: the same for predicates'),
}
_NON_FILE_OPTIONS = ('format', 'image_dir', 'subset', 'split_key')


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'dataset', type=Path, metavar='DATASET', help="an annotation file, or a dataset's directory"
    )
    add_reader_options(parser)


def add_reader_options(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Add the flags that `get_reader_options` collects, except for the attributes ``without``."""
    add = parser.add_argument_group('reading the dataset').add_argument
    actions = [
        add(flag, dest=attribute, metavar=metavar, help=description)
        for flag, (attribute, metavar, description) in _READER_FLAGS.items()
        if attribute not in without
    ]
    pixel_boxes_help = 'VG150: the boxes are corners in pixels'
    actions.append(add('--pixel-boxes', action='store_true', default=None, help=pixel_boxes_help))
    add(
        '--option',
        action='append',
        default=[],
        type=_parse_option,
        metavar='KEY=VALUE',
        help='any other option of the format, such as min_size=800; repeatable',
    )
    add_import_argument(parser)
    parser.set_defaults(reader_attributes=[action.dest for action in actions])


def get_reader_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the reader options that are set, 'format' included."""
    options = {key: getattr(args, key) for key in args.reader_attributes} | dict(args.option)
    # Paths in arguments resolve against the working directory before the annotation directory.
    for key, value in options.items():
        if key not in _NON_FILE_OPTIONS and isinstance(value, str) and os.path.isfile(value):
            options[key] = Path(value).absolute()
    return {key: value for key, value in options.items() if value is not None}


def open_dataset(args: argparse.Namespace, path: Path) -> Reader:
    from mmrahp.datasets.formats.detect import open_reader

    options = get_reader_options(args)
    return open_reader(path, options.pop('format', None), options)


def _parse_option(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition('=')
    if not separator:
        raise argparse.ArgumentTypeError(f'expected KEY=VALUE, not {text!r}')
    key = key.strip().replace('-', '_')
    try:
        return key, json.loads(value.lower() if value.lower() in ('true', 'false') else value)
    except ValueError:
        return key, value
