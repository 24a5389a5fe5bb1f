"""`mmrahp predict`: images and videos to scene graphs and visualizations."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mmrahp.apis.video.options import DEFAULT_FPS, DEFAULT_SMOOTHING_SECONDS, VideoOptions
from mmrahp.apis.video.sources import VideoSource, has_video_suffix, parse_source
from mmrahp.cli.dataset_options import add_reader_options, get_reader_options
from mmrahp.cli.filter_options import add_filter_options, list_filter_texts, read_filter_options
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import STANDARD_OUTPUT
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

if TYPE_CHECKING:
    from mmrahp.apis.batch import Settings

_VIDEO_OPTIONS = ('fps', 'smoothing', 'duration', 'events', 'min_event_duration')
_VOCABULARY_HELP = 'comma-separated names, a text file with one per line, or a JSON list'


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'predict',
        help='predict the scene graphs of images or a video',
        description='Write one line of JSON for each image or sampled frame: its objects and their '
        'relations.',
        epilog='Exit status: 0 on success, 1 if some input was skipped or damaged, 2 on an error.',
    )
    parser.add_argument(
        'inputs',
        nargs='+',
        metavar='INPUT',
        help='an image, a directory, or an annotation file whose boxes and labels are kept; or a '
        "video file, a camera's index or a stream URL",
    )
    add_vocabulary_arguments(parser)
    parser.add_argument(
        '--top',
        type=parse_positive_integer,
        metavar='N',
        help='keep the best N relations (default: those above the threshold)',
    )
    parser.add_argument(
        '--predicates-per-pair',
        type=parse_positive_integer,
        default=1,
        metavar='K',
        help='keep up to K predicates for each ordered pair (default: 1)',
    )
    parser.add_argument(
        '--threshold',
        type=parse_score,
        metavar='T',
        help='keep relations that score at least T (0..1)',
    )
    parser.add_argument(
        '--explain', action='store_true', help="add each relation's selected region prompts"
    )
    parser.add_argument('--out', type=Path, metavar='FILE', help='default: standard output')
    parser.add_argument(
        '--to',
        choices=('jsonl', 'csv', 'graphml'),
        help='the output format (default: the suffix of --out, or jsonl)',
    )
    parser.add_argument(
        '--draw',
        type=Path,
        metavar='DIR',
        help='visualize each graph in DIR; for a video, DIR may be an .mp4 file',
    )
    parser.add_argument(
        '--resume', action='store_true', help='keep the graphs in --out and add the missing ones'
    )
    add_overwrite_argument(parser)
    add_model_arguments(parser)
    parser.add_argument(
        '--detector',
        metavar='NAME',
        help='a transformers object detector, on the Hugging Face Hub or in a directory, that '
        "replaces the model's own",
    )
    add_filter_options(parser)
    _add_video_arguments(parser)
    add_reader_options(parser, without=('objects', 'predicates', 'exclude'))
    parser.set_defaults(run=run)


def _add_video_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group('video').add_argument
    add(
        '--fps',
        type=float,
        metavar='F',
        help=f'frames to sample per second (default: {DEFAULT_FPS:g})',
    )
    add(
        '--smoothing',
        type=float,
        metavar='SECONDS',
        help=f"the scores' half-life; 0 for none (default: {DEFAULT_SMOOTHING_SECONDS:g})",
    )
    add('--duration', type=float, metavar='SECONDS', help='stop after this much video')
    add('--events', type=Path, metavar='FILE', help='write each relation with its start and end')
    add('--min-event-duration', type=float, metavar='SECONDS', help='drop shorter events')


def add_vocabulary_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--objects', metavar='V', help=f'the object classes: {_VOCABULARY_HELP}')
    parser.add_argument('--predicates', metavar='V', help='the predicates, in the same formats')


def read_vocabulary_arguments(args: argparse.Namespace) -> list[list[str] | None]:
    """Return the objects and the predicates; None selects the model's default."""
    from mmrahp.structures.names import read_names

    return [None if text is None else read_names(text) for text in (args.objects, args.predicates)]


def add_model_arguments(parser: argparse.ArgumentParser, with_device: bool = True) -> None:
    parser.add_argument(
        '--model',
        metavar='M',
        help='a checkpoint, or a builtin model: siglip_corpus (the default), owlvit_vrd or fast',
    )
    parser.add_argument(
        '--bank', metavar='FILE', help="a prompt bank that replaces the model's own"
    )
    if with_device:
        parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU if any)')


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'expected a positive integer, not {text!r}')
    return int(text)


def parse_score(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'expected a number from 0 to 1, not {text!r}')


def run(args: argparse.Namespace) -> int:
    from mmrahp.apis.batch import Settings

    sources = list(map(parse_source, args.inputs))
    objects, predicates = read_vocabulary_arguments(args)
    filter_subject, filter_predicate, filter_object = read_filter_options(args)
    settings = Settings(
        model=args.model,
        bank=args.bank,
        detector=args.detector,
        objects=objects,
        predicates=predicates,
        top=args.top,
        threshold=args.threshold,
        explain=args.explain,
        predicates_per_pair=args.predicates_per_pair,
        filter_subject=filter_subject,
        filter_predicate=filter_predicate,
        filter_object=filter_object,
    )
    guard = OutputGuard(args.overwrite, [args.objects, args.predicates, *list_filter_texts(args)])
    is_video = (
        any(getattr(args, name) is not None for name in _VIDEO_OPTIONS)
        or any(source.kind != 'file' for source in sources)
        or all(has_video_suffix(source.location) for source in sources)
    )
    failures = (_predict_videos if is_video else _predict_images)(args, sources, settings, guard)
    return 1 if failures else 0


def _predict_images(
    args: argparse.Namespace, sources: list[VideoSource], settings: Settings, guard: OutputGuard
) -> list[str]:
    from mmrahp.apis.batch import predict_files

    failures = predict_files(
        [Path(source.location) for source in sources],
        settings,
        output_path=args.out,
        output_format=args.to,
        visualization_directory=args.draw,
        resume=args.resume,
        device=args.device,
        guard=guard,
        reader_options=get_reader_options(args),
    )
    if len(failures) > 1:
        print(f'mmrahp: {len(failures)} images were skipped', file=sys.stderr)
    return failures


def _predict_videos(
    args: argparse.Namespace, sources: list[VideoSource], settings: Settings, guard: OutputGuard
) -> list[str]:
    from mmrahp.apis.video.run import predict_videos
    from mmrahp.structures.output_formats import create_encoder

    if args.resume or get_reader_options(args):
        raise InputError('--resume and the dataset options do not apply to a video')
    if args.min_event_duration is not None and args.events is None:
        raise InputError('--min-event-duration needs --events FILE')
    options = {name: getattr(args, name) for name in ('fps', 'smoothing', 'duration')}
    return predict_videos(
        sources,
        settings,
        VideoOptions(**{name: value for name, value in options.items() if value is not None}),
        encoder=create_encoder(args.out or STANDARD_OUTPUT, args.to),
        events_path=args.events,
        min_event_duration=args.min_event_duration or 0,
        visualization_path=args.draw,
        device=args.device,
        guard=guard,
    )
