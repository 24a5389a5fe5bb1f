"""Region-aware description mining (RAHP, Section 4.2 and Appendix C.2).

The LLM first names the parts of the subject and the object that take part in a relation, then
describes how those parts meet. The method is the paper's; the wording and examples are ours.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from mmrahp.prompts.bank_file import BankContent, Triplet, clean_descriptions
from mmrahp.prompts.llm import LLMClient, LLMRequest, build_object_schema, parse_json_object
from mmrahp.prompts.reference_prompts import parse_description_list
from mmrahp.prompts.response_cache import InvalidResponseError
from mmrahp.prompts.super_entities import SuperEntityMap, assign_super_entities, check_triplet_count
from mmrahp.prompts.templates import stem_predicate
from mmrahp.structures.jsonl import read_graphs
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

# With the template around it, a longer description would exceed CLIP's 77 tokens.
MAX_WORDS = 50

_TASK = (
    'You describe what a relation between two things looks like in a photo. First list the parts '
    'of the subject and of the object that take part in it. Then write about seven short, '
    'different phrases on how those parts are placed: contact, pose, height, depth and size. '
    'Mention only what can be seen, and keep clear which is the subject. Reply with JSON only.'
)
_EXAMPLES: dict[Triplet, dict[str, list[str]]] = {
    ('person', 'holding', 'small animal'): {
        'subject_parts': ['hands', 'forearms', 'chest', 'face'],
        'object_parts': ['belly', 'legs', 'head'],
        'region_descriptions': [
            "the person's hands cupped under the small animal's belly",
            "the person's forearms bent around the small animal",
            "the small animal's body pressed to the person's chest",
            "the small animal's legs dangling off the ground",
            "the person's fingers sunk into the small animal's fur",
            "the small animal's head just below the person's face",
            "the small animal lying within the person's outline",
        ],
    },
    ('lamp', 'hanging from', 'ceiling'): {
        'subject_parts': ['cord', 'shade', 'bulb'],
        'object_parts': ['hook', 'flat underside'],
        'region_descriptions': [
            "the lamp's cord running straight up to the ceiling",
            "the top of the lamp fixed to the ceiling's hook",
            "the lamp's shade in midair below the ceiling",
            "a gap between the lamp's shade and the ceiling",
            "the lamp's bulb casting a glow on the ceiling",
            'a small lamp against the wide ceiling',
        ],
    },
}
_STRING_ARRAY = {'type': 'array', 'items': {'type': 'string'}}
_SCHEMA = build_object_schema(
    {
        'subject_parts': _STRING_ARRAY,
        'object_parts': _STRING_ARRAY,
        'region_descriptions': _STRING_ARRAY,
    }
)
_RESPONSE_TOKENS = 150


def _build_user_message(triplet: Triplet) -> dict[str, str]:
    subject, predicate, object = (name.replace('_', ' ') for name in triplet)
    content = f'Subject: {subject}\nPredicate: {predicate}\nObject: {object}'
    return {'role': 'user', 'content': content}


_PREAMBLE = [{'role': 'system', 'content': _TASK}] + [
    message
    for triplet, example_response in _EXAMPLES.items()
    for message in (
        _build_user_message(triplet),
        {'role': 'assistant', 'content': json.dumps(example_response)},
    )
]


def build_region_requests(triplets: Iterable[Triplet]) -> dict[Triplet, LLMRequest]:
    return {
        triplet: LLMRequest(
            [*_PREAMBLE, _build_user_message(triplet)],
            partial(parse_descriptions, triplet),
            _SCHEMA,
            _RESPONSE_TOKENS,
        )
        for triplet in triplets
    }


def parse_descriptions(triplet: Triplet, response: str) -> list[str]:
    """Return the usable descriptions in a response, or raise ``ValueError`` with the cause."""
    if '{' in response:
        fields = {normalize_name(key): value for key, value in parse_json_object(response).items()}
        descriptions = fields.get('region descriptions', fields.get('descriptions'))
    else:
        descriptions = parse_description_list(response)
    texts = [
        text.rstrip('.')
        for text in clean_descriptions(descriptions, 'the response')
        if 2 <= len(text.split()) <= MAX_WORDS
    ]
    # Small models repeat the worked examples, regardless of the request.
    example_texts = {
        text
        for example, example_response in _EXAMPLES.items()
        if _stem_triplet(example) != _stem_triplet(triplet)
        for text in example_response['region_descriptions']
    }
    original_texts = [text for text in dict.fromkeys(texts) if text.lower() not in example_texts]
    if not original_texts:
        raise InvalidResponseError(
            f'the response {"copies a worked example" if texts else "has no descriptions"}'
        )
    return original_texts


def _stem_triplet(triplet: Triplet) -> list[str]:
    return [stem_predicate(name) for name in triplet]


def list_all_triplets(super_entity_map: SuperEntityMap, predicates: Sequence[str]) -> list[Triplet]:
    check_triplet_count(len(predicates), len(super_entity_map) ** 2)
    return [(s, p, o) for p, s, o in product(predicates, super_entity_map, super_entity_map)]


def read_dataset_triplets(
    path: Path,
    super_entity_map: SuperEntityMap,
    predicates: Sequence[str] | None,
    encoder_cfg: Mapping[str, Any],
) -> list[Triplet]:
    """Return the super triplets that occur in a scene-graph JSON Lines file.

    Args:
        predicates: Keep only these, in any inflection. None keeps all.
        encoder_cfg: The encoder that assigns unlisted class names to super entities.
    """
    triplets = dict.fromkeys(triplet for graph in read_graphs(path) for triplet in graph.triplets())
    if predicates is None:
        predicates = list({normalize_name(p): p for _, p, _ in reversed(triplets)}.values())[::-1]
    by_stem = {stem_predicate(name): name for name in predicates}
    by_name = {normalize_name(name): name for name in predicates}
    selected = [
        (s, predicate, o)
        for s, p, o in triplets
        if (predicate := by_name.get(normalize_name(p)) or by_stem.get(stem_predicate(p)))
    ]
    if not selected:
        raise InputError(f'{path}: contains no relation with the requested predicates')
    class_names = [name for s, _, o in selected for name in (s, o)]
    super_entity_of = assign_super_entities(class_names, super_entity_map, encoder_cfg)
    return list(dict.fromkeys((super_entity_of[s], p, super_entity_of[o]) for s, p, o in selected))


def generate_bank(
    client: LLMClient,
    super_entity_map: SuperEntityMap,
    predicates: Sequence[str],
    triplets: Iterable[Triplet],
) -> tuple[BankContent, dict[Triplet, str]]:
    """Request each triplet's descriptions. Return the bank and each failed triplet's error."""
    results = client.run_requests(build_region_requests(triplets), 'Describing triplets')
    metadata = {
        'model': client.settings.model,
        **results.summarize_parameters(),
        'prompt': [*_PREAMBLE, _build_user_message(('{subject}', '{predicate}', '{object}'))],
    }
    return BankContent(super_entity_map, predicates, results.responses, metadata), results.failures
