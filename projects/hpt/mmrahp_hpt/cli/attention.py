"""Draw the entities and attributes that tuned text encoders attend to (the paper's Figure 4)."""

import argparse
import json
from pathlib import Path
from typing import Any

from mmrahp.structures.names import read_names
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

from ..language.knowledge import ClassSet
from . import options

SUFFIXES = ('.png', '.jpg', '.pdf', '.svg')
MAX_CLASSES = 30


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser('attention', help='draw Figure 4', description=__doc__)
    parser.add_argument('checkpoints', nargs='+', help='of HPT or its ablations, one per column')
    parser.add_argument('--classes', required=True, help='comma-separated names, one per row')
    parser.add_argument('--language', required=True, help='language data for the classes')
    parser.add_argument('--titles', help='comma-separated column titles')
    parser.add_argument('--top', type=options.parse_count, default=4, help='phrases; 4 by default')
    parser.add_argument('--out', type=Path, required=True, help=', '.join(SUFFIXES))
    add_overwrite_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() not in SUFFIXES:
        raise InputError(f'{args.out}: the name must end in one of {", ".join(SUFFIXES)}')
    guard = OutputGuard(args.overwrite, [*args.checkpoints, args.classes])
    guard.check(args.out)
    classes = ClassSet(read_names(args.classes), language=args.language)
    if len(classes.names) > MAX_CLASSES:
        raise InputError(f'--classes has {len(classes.names)} names; the limit is {MAX_CLASSES}')
    titles = args.titles.split(',') if args.titles else args.checkpoints
    if len(set(titles)) != len(args.checkpoints):
        raise InputError(f'--titles needs one distinct title per checkpoint, got {titles}')

    from ..classifier import load_classifier
    from ..models import HPT
    from ..visualization import draw_attention, select_top_phrases

    columns = {}
    for title, checkpoint in zip(titles, args.checkpoints):
        model, _ = load_classifier(checkpoint)
        if not isinstance(model, HPT):
            raise InputError(f'{checkpoint}: {type(model).__name__} has no hierarchical encoder')
        by_class = model.text_encoder.compute_phrase_attention(classes)
        columns[title] = [select_top_phrases(scores, args.top) for scores in by_class]
    with guard.track(args.out):
        draw_attention(columns, classes.names, args.out)
    results = {title: dict(zip(classes.names, column)) for title, column in columns.items()}
    print(json.dumps(results, indent=2, ensure_ascii=False))
