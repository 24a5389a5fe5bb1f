"""Generate HPT's class descriptions and graphs with an LLM."""

import argparse
import sys
from pathlib import Path
from typing import Any

from mmrahp.structures.names import clean_names, read_names
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_data_dir, is_stream
from mmrahp.utils.llm_settings import LLMSettings
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument

from ..benchmarks import Benchmark, get_benchmark
from . import options

CUSTOM_CLASSES = Benchmark(title='classes', directory='', image_dir='')
MAX_DESCRIPTIONS = 20


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser('describe', help='write language data', description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument('--classes', help='comma-separated names, or a file')
    source.add_argument('--folder', type=Path, help='a dataset directory, as for tune')
    source.add_argument(
        '--dataset', type=options.parse_dataset, help="use this benchmark's classes"
    )
    parser.add_argument(
        '--out', type=Path, required=True, metavar='DIRECTORY', help='new classes are added to it'
    )
    add_overwrite_argument(parser)
    parser.add_argument('--kind', help='the supercategory, as in "dog breeds"')
    parser.add_argument('--subject', help='the template of a name, as in "a {} dog"')
    parser.add_argument(
        '--count',
        type=options.parse_count,
        default=5,
        help='descriptions per class; 5 by default',
    )
    parser.add_argument('--dry-run', action='store_true', help='count the requests; send none')
    LLMSettings.add_arguments(parser)
    parser.set_defaults(run=run, temperature=1.0)


def run(args: argparse.Namespace) -> int:
    from mmrahp.prompts.llm import LLMClient
    from mmrahp.prompts.response_cache import get_response_cache_path

    from ..language.generation import LanguageGenerator

    if args.subject and '{}' not in args.subject:
        raise InputError(f'--subject {args.subject!r} needs {{}} for the class name')
    if is_stream(args.out):
        raise InputError(f'{args.out}: --out must be a directory')
    if args.count > MAX_DESCRIPTIONS:
        raise InputError(f'--count is {args.count}; the limit is {MAX_DESCRIPTIONS}')
    benchmark = get_benchmark(args.dataset) if args.dataset else CUSTOM_CLASSES
    names = [name.replace('_', ' ') for name in _read_class_names(args, benchmark)]
    generator = LanguageGenerator(
        args.out / 'description' / f'{benchmark.title}.json',
        args.kind or benchmark.supercategory,
        args.subject or benchmark.subject,
        args.count,
    )
    client = LLMClient(
        LLMSettings.from_arguments(args), get_response_cache_path(args.out / benchmark.title)
    )
    if args.dry_run:
        estimate = client.estimate_cost(generator.build_description_requests(names))
        print(f'Descriptions: {estimate}. Each then takes one more request for its graph.')
        return 0
    failures = generator.generate(client, names, OutputGuard(args.overwrite, [args.classes]))
    for name, cause in failures.items():
        print(f'mmrahp-hpt: error: {name!r} is skipped: {cause}', file=sys.stderr)
    hint = '; rerun the command to retry the others' if failures else ''
    print(f'{len(names) - len(failures)} of {len(names)} classes are in {args.out}{hint}')
    return 1 if failures else 0


def _read_class_names(args: argparse.Namespace, benchmark: Benchmark) -> list[str]:
    if args.classes is not None:
        return read_names(args.classes)
    from ..datasets.dataset import read_custom_splits
    from ..datasets.layouts import LAYOUTS

    if args.folder:
        return clean_names(read_custom_splits(args.folder)[0])
    directory = get_data_dir() / benchmark.directory
    return clean_names(LAYOUTS[benchmark.layout](benchmark, directory, 'test').names)
