"""``mmrahp prompts``: cluster class names, and generate, import and inspect prompt banks."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from mmrahp.apis.model_names import DEFAULT_MODEL, FAST_MODEL, read_builtin_model_cfg
from mmrahp.utils.errors import InputError
from mmrahp.utils.imports import add_import_argument
from mmrahp.utils.llm_settings import LLMSettings
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument
from mmrahp.utils.resources import list_builtin_models

_VOCABULARY_HELP = 'a comma-separated list, a text file with one name per line, or a JSON list'
_SUPER_ENTITIES_HELP = 'a file that `cluster` wrote, or a builtin map: coarse, vg30 or oiv6'
_MAX_REPORTED_FAILURES = 10


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser('prompts', help='build and inspect prompt banks')
    steps = parser.add_subparsers(required=True, metavar='STEP')

    def add_step(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        step = steps.add_parser(
            name, help=summary, description=f'{summary[0].upper()}{summary[1:]}.'
        )
        step.set_defaults(run=run)
        return step

    step = add_step('cluster', _run_cluster, 'group object names into super entities')
    step.add_argument('--objects', required=True, metavar='V', help=_VOCABULARY_HELP)
    method = step.add_mutually_exclusive_group(required=True)
    method.add_argument('--count', type=int, metavar='N', help='the number of super entities')
    method.add_argument('--mapping', metavar='F', help=f'use a fixed map: {_SUPER_ENTITIES_HELP}')
    step.add_argument('--seed', type=int, default=0, help='the K-means seed (default: 0)')
    step.add_argument('--out', type=Path, metavar='F', help='default: standard output')
    add_overwrite_argument(step)
    LLMSettings.add_arguments(step, 'names the clusters (default: none; WordNet names them)')

    step = add_step('generate', _run_generate, 'generate region descriptions with an LLM')
    step.add_argument('--super-entities', required=True, metavar='F', help=_SUPER_ENTITIES_HELP)
    step.add_argument('--predicates', metavar='V', help=_VOCABULARY_HELP)
    step.add_argument(
        '--triplets-from',
        type=Path,
        metavar='JSONL',
        help='request only the triplets that occur in these scene graphs',
    )
    step.add_argument('--out', type=Path, metavar='F', help='the bank; a rerun completes it')
    add_overwrite_argument(step)
    step.add_argument('--dry-run', action='store_true', help='only count requests and tokens')
    LLMSettings.add_arguments(step)

    step = add_step('import', _run_import, "convert the RAHP authors' region prompts into a bank")
    step.add_argument('file', type=Path, help='descriptions or raw responses; JSON or JSON Lines')
    step.add_argument(
        '--super-entities',
        metavar='F',
        help="the authors' entity map (default: the builtin map that matches the keys)",
    )
    step.add_argument('--model', default='unknown', help='the LLM that wrote it, as metadata')
    step.add_argument('--out', type=Path, required=True, metavar='F', help='the bank')
    add_overwrite_argument(step)

    step = add_step('show', _run_show, 'print the prompts of one triplet')
    for role in ('subject', 'predicate', 'object'):
        step.add_argument(role, metavar=role.upper())
    step.add_argument('--bank', type=Path, metavar='F', help="default: the model's own")
    step.add_argument('--json', action='store_true', help='print JSON')

    step = add_step('encode', _run_encode, "encode a bank's prompts ahead of its first use")
    step.add_argument('bank', type=Path)

    for step in (steps.choices['show'], steps.choices['encode']):
        step.add_argument(
            '--model',
            choices=[*list_builtin_models(), FAST_MODEL],
            default=DEFAULT_MODEL,
            help=f'the builtin model that will score the prompts (default: {DEFAULT_MODEL})',
        )
        step.add_argument(
            '--encoder',
            metavar='TYPE',
            help="another model's encoder, such as CLIP (default: that of --model)",
        )
        add_import_argument(step)


def _run_cluster(args: argparse.Namespace) -> int:
    from mmrahp.prompts.llm import LLMClient
    from mmrahp.prompts.llm_naming import rename_super_entities
    from mmrahp.prompts.response_cache import get_response_cache_path
    from mmrahp.registry import CLUSTERERS
    from mmrahp.structures.names import read_names

    names, settings = read_names(args.objects), LLMSettings.from_arguments(args)
    guard = _create_guard(args, args.objects, args.mapping)
    if args.base_url and not args.model:
        raise InputError('--base-url needs --model, the LLM that names the clusters')
    if args.mapping:
        clusterer_cfg = dict(type='MappingClusterer', mapping=args.mapping)
    else:
        clusterer_cfg = dict(type='WordNetClusterer', count=args.count, seed=args.seed)
    super_entities = CLUSTERERS.build(clusterer_cfg)(names)
    failures: dict[str, str] = {}
    if args.model:  # Not $OPENAI_MODEL, which would make this step cost money by default.
        client = LLMClient(settings, args.out and get_response_cache_path(args.out))
        super_entities, failures = rename_super_entities(super_entities, client)
    if args.out:
        guard.write_json(args.out, super_entities)
    else:
        print(json.dumps(super_entities, indent=2, ensure_ascii=False))
    return _report_failures(failures, 'clusters were not renamed')


def _run_generate(args: argparse.Namespace) -> int:
    from mmrahp.prompts import mining
    from mmrahp.prompts.llm import LLMClient
    from mmrahp.prompts.response_cache import get_response_cache_path
    from mmrahp.prompts.super_entities import check_triplet_count, read_super_entity_map
    from mmrahp.structures.names import read_names

    if not (args.out or args.dry_run):
        raise InputError('pass --out for the bank, or --dry-run')
    client = LLMClient(
        LLMSettings.from_arguments(args), args.out and get_response_cache_path(args.out)
    )
    super_entities = read_super_entity_map(args.super_entities)
    predicates = None if args.predicates is None else read_names(args.predicates)
    if args.triplets_from:
        triplets = mining.read_dataset_triplets(args.triplets_from, super_entities, predicates, {})
        predicates = predicates or list(dict.fromkeys(predicate for _, predicate, _ in triplets))
    elif predicates:
        triplets = mining.list_all_triplets(super_entities, predicates)
    else:
        raise InputError('pass --predicates, --triplets-from or both')
    check_triplet_count(len(predicates), len(super_entities) ** 2)

    estimate = client.estimate_cost(mining.build_region_requests(triplets))
    print(estimate, file=sys.stdout if args.dry_run else sys.stderr)
    if args.dry_run:
        if estimate.requests and not args.triplets_from:
            print('--triplets-from requests only the triplets of a dataset.', file=sys.stderr)
        return 0
    guard = _create_guard(args, args.super_entities, args.predicates, args.triplets_from)
    bank, failures = mining.generate_bank(client, super_entities, predicates, triplets)
    if bank.descriptions:
        with guard.track(args.out):
            bank.write(args.out)
    outcome = f'{args.out} has the others' if bank.descriptions else 'no bank was written'
    failures_by_name = {', '.join(triplet): cause for triplet, cause in failures.items()}
    summary = f'triplets got no descriptions; {outcome}. A rerun retries only these'
    return _report_failures(failures_by_name, summary)


def _run_import(args: argparse.Namespace) -> None:
    from mmrahp.prompts.reference_prompts import import_reference_prompts

    guard = _create_guard(args, args.file, args.super_entities)
    bank = import_reference_prompts(args.file, args.super_entities, args.model)
    with guard.track(args.out):
        bank.write(args.out)
    count = sum(map(bool, bank.descriptions.values()))
    total = len(bank.predicates) * len(bank.groups) ** 2
    print(f'{args.out}: {count:,} of {total:,} triplets have descriptions', file=sys.stderr)


def _run_show(args: argparse.Namespace) -> None:
    from mmrahp.prompts import FilePromptBank, PromptBank
    from mmrahp.prompts.super_entities import assign_super_entities
    from mmrahp.registry import PROMPT_BANKS
    from mmrahp.structures.names import clean_names

    [subject], [predicate], [object] = (
        clean_names([getattr(args, role)], role.upper())
        for role in ('subject', 'predicate', 'object')
    )
    bank_cfg = read_builtin_model_cfg(args.model)['classifier']['bank']
    bank: PromptBank = FilePromptBank(args.bank) if args.bank else PROMPT_BANKS.build(bank_cfg)
    super_entity_of = assign_super_entities([subject, object], bank.groups, _get_encoder_cfg(args))
    triplet = super_entity_of[subject], predicate, super_entity_of[object]
    entity = bank.format_entity_prompt(*triplet)
    regions = [bank.format_region_prompt(text) for text in bank.descriptions(*triplet)]
    if args.json:
        content = {'triplet': triplet, 'entity_prompt': entity, 'region_prompts': regions}
        print(json.dumps(content, indent=2, ensure_ascii=False))
        return
    print(f'Super entities: {subject} -> {triplet[0]}, {object} -> {triplet[2]}')
    print(f'Entity-aware prompt:\n  {entity}')
    print(
        'Region-aware prompts:',
        *regions or ['none; only the entity-aware prompt is scored'],
        sep='\n  ',
    )


def _run_encode(args: argparse.Namespace) -> None:
    from mmrahp.prompts import FilePromptBank

    bank, encoder_cfg = FilePromptBank(args.bank), _get_encoder_cfg(args)

    from mmrahp.encoders.base import build_encoder
    from mmrahp.encoders.precision import get_default_device
    from mmrahp.prompts.encoding import encode_bank

    encoded = encode_bank(bank, bank.predicates, build_encoder(encoder_cfg, get_default_device()))
    entities, regions = encoded.entity.shape[:2].numel(), len(encoded.regions)
    print(f'{entities:,} entity-aware and {regions:,} region-aware prompts', file=sys.stderr)


def _get_encoder_cfg(args: argparse.Namespace) -> dict[str, str]:
    from mmrahp.registry import ENCODERS

    if args.encoder is None:
        return read_builtin_model_cfg(args.model).get('encoder', {})
    if not ENCODERS.is_registered(args.encoder):
        raise InputError(f'--encoder {args.encoder}: no such encoder is registered')
    return dict(type=args.encoder)


def _create_guard(args: argparse.Namespace, *inputs: str | Path | None) -> OutputGuard:
    """Check ``args.out`` before any request is paid for, and return the guard that writes it."""
    guard = OutputGuard(args.overwrite, inputs)
    guard.check(args.out, ['.json'])
    return guard


def _report_failures(failures: dict[str, str], consequence: str) -> int:
    """Print the failed requests, and return the exit status."""
    for name, cause in list(failures.items())[:_MAX_REPORTED_FAILURES]:
        print(f'{name}: {cause}', file=sys.stderr)
    if failures:
        print(f'{len(failures):,} {consequence}.', file=sys.stderr)
    return int(bool(failures))
