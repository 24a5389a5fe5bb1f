"""Super entities, region descriptions and the prompt banks that hold them.

Nothing imported here needs torch, WordNet or an LLM client; modules that do are imported by name.
"""

from mmrahp.prompts.bank import EmbeddedPromptBank, PromptBank
from mmrahp.prompts.bank_file import FilePromptBank
from mmrahp.prompts.clusterers import MappingClusterer, WordNetClusterer
from mmrahp.prompts.templates import stem_predicate

__all__ = [
    'EmbeddedPromptBank',
    'FilePromptBank',
    'MappingClusterer',
    'PromptBank',
    'WordNetClusterer',
    'stem_predicate',
]
