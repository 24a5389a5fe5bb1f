"""`mmrahp export`: a model as one ONNX file."""

import argparse
from pathlib import Path

from mmrahp.apis.model_names import get_checkpoint_path
from mmrahp.cli.predict import (
    add_model_arguments,
    add_vocabulary_arguments,
    read_vocabulary_arguments,
)
from mmrahp.utils.extras import require_extra
from mmrahp.utils.imports import add_import_argument
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'export',
        help='write the model as ONNX',
        description='Write one ONNX file that predicts scored triplets for a fixed vocabulary.',
    )
    parser.add_argument(
        '--out', type=Path, default='mmrahp.onnx', metavar='FILE', help='default: mmrahp.onnx'
    )
    add_overwrite_argument(parser)
    add_vocabulary_arguments(parser)
    add_model_arguments(parser, with_device=False)
    add_import_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    inputs = [get_checkpoint_path(args.model), args.bank, args.objects, args.predicates]
    guard = OutputGuard(args.overwrite, inputs)
    guard.check(args.out, ['.onnx'])
    objects, predicates = read_vocabulary_arguments(args)
    with require_extra('onnx'):
        from mmrahp.apis.export import export_onnx
    from mmrahp.apis.inferencer import SceneGraphInferencer

    inferencer = SceneGraphInferencer(args.model, 'cpu', args.bank)
    with guard.track(args.out):
        export_onnx(inferencer, args.out, objects, predicates)
