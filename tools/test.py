"""Score a checkpoint on a config's test set."""

import argparse
import os
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.files import STANDARD_OUTPUT
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES, OutputGuard, add_overwrite_argument


def enable_visualization(cfg: Config, args: argparse.Namespace) -> None:
    """Keep the config's settings of the hook and the visualizer, which it may also lack."""
    hook = cfg.setdefault('default_hooks', {}).get('visualization') or {}
    cfg.default_hooks['visualization'] = {
        'type': 'SceneGraphVisualizationHook',
        **hook,
        **dict(draw=True, test_out_dir=args.show_dir, overwrite=args.overwrite),
    }
    cfg.visualizer = {'type': 'SceneGraphVisualizer', **(cfg.get('visualizer') or {})}


def list_annotation_files(dataset: Any) -> list[Path]:
    """The files that ``dataset`` reads, through any of MMEngine's dataset wrappers."""
    if hasattr(dataset, 'reader'):
        return [dataset.reader.path]
    children = (
        [dataset.dataset] if hasattr(dataset, 'dataset') else getattr(dataset, 'datasets', [])
    )
    return [path for child in children for path in list_annotation_files(child)]


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument('checkpoint', nargs='?', help='omitted for a training-free model')
    parser.add_argument('--amp', action='store_true', help='test in mixed precision')
    parser.add_argument('--out', metavar='FILE', help='write the metrics to this JSON file')
    parser.add_argument(
        '--predictions', metavar='FILE', help='write the predictions as scene-graph JSON Lines'
    )
    parser.add_argument(
        '--show-dir', metavar='DIRECTORY', help='draw ground truth and prediction for each image'
    )
    add_overwrite_argument(parser)
    args = parser.parse_args()
    cfg = load_config(args)
    guard = OutputGuard(args.overwrite, inputs=[args.config, args.checkpoint])
    guard.check(args.out, ['.json'])
    guard.check(args.predictions, JSON_LINES_SUFFIXES)
    if args.predictions == STANDARD_OUTPUT:
        raise InputError('--predictions must be a file, since the log goes to standard output')
    if (
        args.out
        and args.predictions
        and os.path.realpath(args.out) == os.path.realpath(args.predictions)
    ):
        raise InputError(f'{args.out}: --out and --predictions must be different files')
    if args.show_dir:
        guard.check_directory(args.show_dir)
        enable_visualization(cfg, args)

    # Imported late, so that a mistyped argument does not wait for torch.
    from mmrahp.encoders.precision import autocast, get_default_device
    from mmrahp.engine.launch import leave_process_group
    from mmrahp.engine.runner import Runner
    from mmrahp.evaluation.prediction_writer import PredictionWriter

    runner = Runner.for_testing(cfg, args.checkpoint)
    dataset = runner.test_dataloader.dataset
    guard.add_inputs(list_annotation_files(dataset))
    guard.check(args.out)
    guard.check(args.predictions)
    if (args.predictions or args.show_dir) and 'vocabulary' not in getattr(dataset, 'metainfo', ()):
        raise InputError(f'{args.config}: --predictions and --show-dir need a scene-graph dataset')
    if args.predictions:
        writer = PredictionWriter(args.predictions, args.overwrite)
        writer.dataset_meta = dataset.metainfo
        runner.test_evaluator.metrics.append(writer)
    if args.amp:
        model = runner.unwrapped_model
        # MMEngine's loop sets its own autocast state, so ours goes inside it.
        model.test_step = autocast(get_default_device())(model.test_step)
    metrics = runner.test()
    if args.out and runner.rank == 0:
        guard.write_json(args.out, metrics)
    leave_process_group()


if __name__ == '__main__':
    with exit_on_input_error('test.py'):
        main()
