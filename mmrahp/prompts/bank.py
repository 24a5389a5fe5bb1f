"""Prompt banks: the texts of RAHP's two prompt levels, for any triplet."""

import os
import re
from abc import ABC, abstractmethod
from functools import cache

from mmrahp.prompts.super_entities import DATA_DIR, SuperEntityMap, read_super_entity_map
from mmrahp.prompts.templates import Templates, add_article, stem_predicate
from mmrahp.registry import PROMPT_BANKS
from mmrahp.utils.files import read_json

_ROLE_PATTERN = re.compile(r'\b(subject|object)\b')


class PromptBank(ABC):
    """Text only; :func:`mmrahp.prompts.encoding.encode_bank` turns a bank into tensors.

    Attributes:
        groups: The super-entity map.
        super_entities: The C super entities, in order.
        templates: The templates of both prompt levels.
        shares_descriptions: Whether descriptions depend on the predicate alone.
    """

    shares_descriptions = False

    def __init__(self, groups: SuperEntityMap, templates: Templates | None = None) -> None:
        self.groups = groups
        self.super_entities = tuple(groups)
        self.templates = templates or Templates()

    def format_entity_prompt(self, subject: str, predicate: str, object: str) -> str:
        """Return the entity-aware prompt of two super entities and any predicate."""
        return self.templates.entity.format(
            subject=add_article(subject),
            predicate=predicate.replace('_', ' '),
            object=add_article(object),
        )

    def format_region_prompt(self, description: str) -> str:
        """Return the region-aware prompt of one description."""
        return self.templates.region.format(description=description)

    @abstractmethod
    def descriptions(self, subject: str, predicate: str, object: str) -> tuple[str, ...]:
        """Return a triplet's region descriptions, without the template; empty if it has none."""


@PROMPT_BANKS.register_module()
class EmbeddedPromptBank(PromptBank):
    """The model-written descriptions that ship with the package, about 7 a predicate.

    Args:
        super_entities: 'vg30', 'oiv6', 'coarse', 'person_object', a file or a mapping; see
            ``read_super_entity_map``.
        fill_names: Replace 'subject' and 'object' in descriptions with the super entities' names.
            Each super pair then has its own texts, as in the paper, at C² times the cost.
        natural_phrases: Use one inflection of each known predicate in entity-aware prompts:
            'riding' for 'ride' and 'rides'. Inflections then get equal scores, so disable this
            for a vocabulary that distinguishes 'wears' from 'wearing'.
        templates: The ``entity`` and ``region`` of :class:`Templates`.
    """

    def __init__(
        self,
        super_entities: str | os.PathLike | SuperEntityMap = 'vg30',
        fill_names: bool = False,
        natural_phrases: bool = False,
        templates: dict | None = None,
    ) -> None:
        super().__init__(read_super_entity_map(super_entities), Templates(**templates or {}))
        self.shares_descriptions = not fill_names
        self.natural_phrases = natural_phrases

    def format_entity_prompt(self, subject: str, predicate: str, object: str) -> str:
        if self.natural_phrases:
            predicate = get_natural_phrase(predicate)
        return super().format_entity_prompt(subject, predicate, object)

    def descriptions(self, subject: str, predicate: str, object: str) -> tuple[str, ...]:
        _, texts = _read_embedded_descriptions().get(stem_predicate(predicate), ('', ()))
        if self.shares_descriptions:
            return texts
        names = {'subject': subject, 'object': object}
        return tuple(_ROLE_PATTERN.sub(lambda role: names[role[0]], text) for text in texts)


def get_natural_phrase(predicate: str) -> str:
    """Return the embedded bank's inflection, 'riding' for 'rides', or else ``predicate``."""
    return _read_embedded_descriptions().get(stem_predicate(predicate), (predicate,))[0]


def canonicalize_predicate(predicate: str) -> str:
    """A key that inflections and plain aliases share: "rides", "riding" and "riding on"."""
    return stem_predicate(get_natural_phrase(predicate))


@cache
def _read_embedded_descriptions() -> dict[str, tuple[str, tuple[str, ...]]]:
    """Map the stem of each embedded predicate and alias to its phrase and descriptions."""
    content = read_json(DATA_DIR / 'descriptions.json')
    texts = content['descriptions']
    phrases = {**content['aliases'], **{phrase: phrase for phrase in texts}}
    return {
        stem_predicate(name): (phrase, tuple(texts[phrase])) for name, phrase in phrases.items()
    }
