"""Naming clusters of objects with an LLM (RAHP, Appendix B.1)."""

import json
import re

from mmrahp.prompts.llm import LLMClient, LLMRequest, build_object_schema, parse_json_object
from mmrahp.prompts.response_cache import InvalidResponseError
from mmrahp.prompts.super_entities import SuperEntityMap
from mmrahp.structures.vocabulary import normalize_name

_TASK = (
    'You name groups of objects. First note in a few words what the members have in common. Then '
    'give three different names for the group, the best first. Each is a plain singular noun of '
    'one to three words that fits "a photo of a ___". Reply with JSON only.'
)
_EXAMPLE_RESPONSE = {
    'in_common': 'they give off light',
    'names': ['light source', 'lighting', 'household light'],
}
_PREAMBLE = [
    {'role': 'system', 'content': _TASK},
    {'role': 'user', 'content': 'candle, lantern, chandelier, torch'},
    {'role': 'assistant', 'content': json.dumps(_EXAMPLE_RESPONSE)},
]
_SCHEMA = build_object_schema(
    {'in_common': {'type': 'string'}, 'names': {'type': 'array', 'items': {'type': 'string'}}}
)
_NAME_PATTERN = re.compile(r"[^\W\d][\w'-]{0,29}( [\w'-]{1,30}){0,2}")
_MAX_PROMPT_MEMBERS = 100


def rename_super_entities(
    clusters: SuperEntityMap, client: LLMClient
) -> tuple[SuperEntityMap, dict[str, str]]:
    """Give each cluster the LLM's best unused name; it keeps its name if there is none.

    Returns:
        The renamed clusters, and the error for each cluster whose request failed.
    """
    requests = {
        name: LLMRequest(
            [*_PREAMBLE, {'role': 'user', 'content': ', '.join(members[:_MAX_PROMPT_MEMBERS])}],
            _parse_names,
            _SCHEMA,
            response_tokens=40,
        )
        for name, members in clusters.items()
        if members
    }
    results = client.run_requests(requests, 'Naming clusters')
    # A cluster's current name stays reserved until that cluster is renamed.
    reserved_by = {normalize_name(name): name for name in clusters}
    cluster_of = {normalize_name(member): name for name in clusters for member in clusters[name]}
    renamed = {}
    for current in clusters:
        candidates = results.responses.get(current, [])
        for new_name in [*candidates, current]:
            if reserved_by.get(new_name, current) == cluster_of.get(new_name, current) == current:
                break
        del reserved_by[normalize_name(current)]
        reserved_by[normalize_name(new_name)] = current
        renamed[new_name] = clusters[current]
    return renamed, results.failures


def _parse_names(response: str) -> list[str]:
    content = parse_json_object(response) if '{' in response else {'name': response.strip('"\'.')}
    candidates = content.get('names', [content.get('name')])
    candidates = candidates if isinstance(candidates, list) else [candidates]
    names = [normalize_name(name) for name in candidates if isinstance(name, str)]
    if not (names := [name for name in names if _NAME_PATTERN.fullmatch(name)]):
        raise InvalidResponseError('the response contains no name of one to three words')
    return names
