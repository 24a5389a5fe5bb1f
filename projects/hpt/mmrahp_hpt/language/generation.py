"""Generating class descriptions with an LLM, and then a graph for each description."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from mmrahp.prompts.llm import LLMClient, LLMRequest, build_object_schema, parse_json_object
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import write_json
from mmrahp.utils.outputs import OutputGuard

from .knowledge import (
    ATTRIBUTE_RELATIONS,
    ATTRIBUTES,
    ENTITIES,
    ENTITY_RELATIONS,
    Description,
    Language,
    find_language_files,
    read_language_file,
)

SYSTEM_PROMPT = 'You are skilled at telling the classes of images apart.'
DESCRIPTION_PROMPTS = (
    'Among {kind}, what is the look of {subject}?',
    'Among {kind}, by which features does one recognise {subject}?',
    'Among {kind}, how can one tell {subject} by sight?',
    'How does {subject} differ visually from other {kind}?',
    'Which visual cue does {subject} have that no other {kind} have?',
)
GRAPH_PROMPT = (
    'Split the sentence below into a JSON object with these four keys, and reply with nothing else.'
    f'\n"{ENTITIES}": a list of the things that it names, as strings.'
    f'\n"{ATTRIBUTES}": a list of their qualities, as strings.'
    f'\n"{ENTITY_RELATIONS}": a list of objects with the keys "entity1", "relationship", "entity2".'
    f'\n"{ATTRIBUTE_RELATIONS}": a list of objects with the keys '
    '"entity", "relationship", "attribute".'
    '\n\nSentence: '
)
# Small models need an in-context example.
EXAMPLE_SENTENCE = 'A zebra has a striped coat.'
EXAMPLE_GRAPH = {
    ENTITIES: ['zebra', 'coat'],
    ATTRIBUTES: ['striped'],
    ENTITY_RELATIONS: [dict(entity1='zebra', relationship='has', entity2='coat')],
    ATTRIBUTE_RELATIONS: [dict(entity='coat', relationship='is', attribute='striped')],
}
# CLIP's limit of 75 tokens is about `MAX_WORDS` words.
MIN_WORDS, MAX_WORDS = 3, 60


def _build_array_schema(*keys: str) -> dict[str, Any]:
    text = {'type': 'string'}
    return {
        'type': 'array',
        'items': build_object_schema(dict.fromkeys(keys, text)) if keys else text,
    }


GRAPH_SCHEMA = build_object_schema(
    {
        ENTITIES: _build_array_schema(),
        ATTRIBUTES: _build_array_schema(),
        ENTITY_RELATIONS: _build_array_schema('entity1', 'relationship', 'entity2'),
        ATTRIBUTE_RELATIONS: _build_array_schema('entity', 'relationship', 'attribute'),
    }
)


def parse_description(response: str) -> str:
    words = response.strip().strip('"').split()
    if not MIN_WORDS <= len(words) <= MAX_WORDS:
        raise ValueError(f'the description has {len(words)} words, not {MIN_WORDS} to {MAX_WORDS}')
    return ' '.join(words)


def parse_graph(sentence: str, response: str) -> dict[str, Any]:
    """Return the JSON object in ``response``; raise ValueError unless it is a valid graph."""
    graph = parse_json_object(response)
    entities = map(normalize_name, Description.parse(sentence, graph).entities)
    if not any(entity and entity in normalize_name(sentence) for entity in entities):
        raise ValueError('the graph names no entity of the description')
    return graph


def _build_messages(*turns: str) -> list[dict[str, str]]:
    roles = cycle(['user', 'assistant'])
    messages = [dict(role=role, content=text) for role, text in zip(roles, turns)]
    return [dict(role='system', content=SYSTEM_PROMPT), *messages]


def build_graph_request(sentence: str) -> LLMRequest:
    example = GRAPH_PROMPT + EXAMPLE_SENTENCE, json.dumps(EXAMPLE_GRAPH)
    messages = _build_messages(*example, GRAPH_PROMPT + sentence)
    return LLMRequest(messages, partial(parse_graph, sentence), GRAPH_SCHEMA, response_tokens=250)


@dataclass(frozen=True)
class LanguageGenerator:
    """Adds classes to a pair of language files. Existing entries are kept.

    Attributes:
        path: The description file.
        supercategory: The plural noun for all classes, as in "flower types".
        subject: The template of a class name, as in "a flower {}".
        description_count: The number of descriptions per class.
    """

    path: Path
    supercategory: str = 'objects'
    subject: str = '{}'
    description_count: int = len(DESCRIPTION_PROMPTS)

    def build_description_requests(self, names: Sequence[str]) -> dict[tuple[str, int], LLMRequest]:
        """The requests for classes that the files lack, by class name and description index."""
        descriptions, structures = self._read_files()
        existing = Language(descriptions, structures, str(self.path))
        requests = {}
        for name in names:
            if name in existing:
                # This raises if the entry has too few descriptions.
                existing.get_descriptions(name, self.description_count)
                continue
            for index in range(self.description_count):
                repetition, prompt_index = divmod(index, len(DESCRIPTION_PROMPTS))
                text = DESCRIPTION_PROMPTS[prompt_index].format(
                    kind=self.supercategory, subject=self.subject.replace('{}', name)
                )
                text += ' Answer in one sentence of 20 words.'
                if repetition:  # An identical request would hit the response cache.
                    text += f' Give answer number {repetition + 1},'
                    text += ' leaving out the most obvious traits.'
                requests[name, index] = LLMRequest(
                    _build_messages(text), parse_description, response_tokens=30
                )
        return requests

    def generate(
        self, client: LLMClient, names: Sequence[str], guard: OutputGuard
    ) -> dict[str, str]:
        """Add the classes whose responses are all valid; return the error of each other class."""
        requests = self.build_description_requests(names)
        if requests:
            self._check_outputs({name for name, _ in requests}, guard)
        texts = client.run_requests(requests, 'Descriptions')
        graph_requests = {key: build_graph_request(text) for key, text in texts.responses.items()}
        graphs = client.run_requests(graph_requests, 'Graphs')
        failures = {name: error for (name, _), error in (texts.failures | graphs.failures).items()}
        if complete := list(dict.fromkeys(name for name, _ in requests if name not in failures)):
            self._add_classes(complete, texts.responses, graphs.responses)
        return failures

    def _read_files(self) -> list[dict]:
        files = find_language_files(self.path)
        return [read_language_file(file) if file.exists() else {} for file in files]

    def _check_outputs(self, names: set[str], guard: OutputGuard) -> None:
        """Apply ``guard`` if one of ``names`` is in a single file, whose entry would be lost."""
        for file, content in zip(find_language_files(self.path), self._read_files()):
            guard.check_writable(file)
            if replaced := sorted(names & content.keys()):
                try:
                    guard.check(file)
                except InputError as error:
                    raise InputError(
                        f'{replaced[0]!r} is in only one of the two language files, so its entry '
                        f'would be replaced. {error}'
                    ) from None

    def _add_classes(self, names: Sequence[str], *responses: Mapping[tuple[str, int], Any]) -> None:
        files = find_language_files(self.path)
        for file, content, entries in zip(files, self._read_files(), responses):
            for name in names:
                content[name] = [entries[name, index] for index in range(self.description_count)]
            # A merge keeps the user's edits, so an edited file must not be recorded as generated.
            (OutputGuard().write_json if _is_generated(file) else write_json)(file, content)


def _is_generated(path: Path) -> bool:
    try:
        OutputGuard().check(path)
    except InputError:
        return False
    return True
