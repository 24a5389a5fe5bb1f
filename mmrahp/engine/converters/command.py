"""The command line that the scripts in tools/model_converters share."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from mmrahp.engine.overrides import add_cfg_options_argument
from mmrahp.structures.names import read_names
from mmrahp.utils.imports import add_import_argument
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

DEFAULT_DIRECTORY = Path('work_dirs/pretrained')
OPEN_IMAGES_CLASS_COUNT = 601
#: OvSGTR's ``sgg_mode``: which classes were held out of its training.
OVSGTR_MODES = ('full', 'ovd', 'ovr', 'ovdr', 'pretraining')
SUFFIXES = ('.pth', '.pt', '.safetensors')


def build_parser(description: str | None, default_name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('checkpoint', type=Path, help="the reference implementation's checkpoint")
    parser.add_argument(
        'output', nargs='?', type=Path, help=f'{DEFAULT_DIRECTORY}/{default_name} by default'
    )
    add_cfg_options_argument(parser, 'model.detector.backbone.depth=50')
    add_import_argument(parser)
    add_overwrite_argument(parser)
    return parser


def convert_detector(
    converter: str, description: str | None, default_name: str, argv: Sequence[str] | None
) -> None:
    """Run the command of a detector, whose checkpoint has no class names."""
    parser = build_parser(description, default_name)
    parser.add_argument(
        '--objects',
        metavar='NAMES',
        help="a file or a list of the class names in id order, if they are not VG150's",
    )
    args = parser.parse_args(argv)
    objects = read_names(args.objects) if args.objects else None
    run_conversion(converter, args, default_name, objects=objects)


def run_conversion(
    converter: str, args: argparse.Namespace, default_name: str, **options: Any
) -> None:
    """Convert ``args.checkpoint``, and write the result.

    Args:
        converter: The module of this package whose ``convert_checkpoint`` takes ``options``.
        default_name: The output's file name, with optional ``{dataset}`` and ``{stem}`` fields.
    """
    guard = OutputGuard(args.overwrite, inputs=[args.checkpoint, getattr(args, 'objects', None)])
    guard.check(args.output, SUFFIXES)

    # Imported late, so that an invalid argument is reported before torch loads.
    from mmrahp.engine.checkpoint import write_checkpoint

    module = import_module(f'{__package__}.{converter}')
    checkpoint = module.convert_checkpoint(args.checkpoint, dict(args.cfg_options), **options)
    class_count = len(checkpoint['vocabulary']['objects'])
    dataset = 'oiv6' if class_count == OPEN_IMAGES_CLASS_COUNT else 'vg'
    name = default_name.format(dataset=dataset, stem=args.checkpoint.stem)
    output = args.output or DEFAULT_DIRECTORY / name
    with guard.track(output):
        write_checkpoint(output, checkpoint)
    tensor_count = len(checkpoint['state_dict'])
    print(f'Wrote {output}: {tensor_count} tensors, {class_count} object classes', file=sys.stderr)
