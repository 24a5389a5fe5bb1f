"""Classify images with a tuned checkpoint, and print one line of JSON per image."""

import argparse
import json
import sys
import warnings
from itertools import islice
from typing import Any

from tqdm import tqdm

from mmrahp.utils.errors import InputError

from . import options


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser('classify', help='classify images', description=__doc__)
    parser.add_argument('checkpoint', help='from `mmrahp-hpt tune` or a training run')
    parser.add_argument('inputs', nargs='+', metavar='IMAGE', help='images and directories')
    parser.add_argument(
        '--classes', help='comma-separated names, or a file; the training classes by default'
    )
    parser.add_argument('--language', help='language data for the classes')
    parser.add_argument(
        '--top', type=options.parse_count, default=5, help='scores per image; 5 by default'
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from mmrahp.structures.names import read_names
    from mmrahp.structures.photos import find_images

    names = None if args.classes is None else read_names(args.classes)
    paths = find_images(args.inputs)

    from ..classifier import PhotoClassifier

    with warnings.catch_warnings(record=True) as caught:
        classifier = PhotoClassifier(args.checkpoint, names, args.language)
    for warning in caught:
        print(f'mmrahp-hpt: warning: {warning.message}', file=sys.stderr)
    exit_code = 0
    results = zip(paths, classifier.iterate_predictions(paths))
    # On a terminal, the printed results already show the progress.
    for path, prediction in tqdm(
        results, total=len(paths), unit='image', delay=2, disable=sys.stdout.isatty()
    ):
        if isinstance(prediction, InputError):
            print(f'mmrahp-hpt: error: {prediction}', file=sys.stderr)
            exit_code = 1
            continue
        scores = {name: round(p, 4) for name, p in islice(prediction.scores.items(), args.top)}
        line = dict(image=str(path), label=prediction.label, scores=scores)
        print(json.dumps(line, ensure_ascii=False), flush=True)
    return exit_code
