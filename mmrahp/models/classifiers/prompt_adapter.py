"""A learned map from the encoder's text space to that of the relation feature R."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.prompts.encoding import EncodedBank
from mmrahp.registry import MODELS
from mmrahp.structures.vocabulary import Vocabulary

# The first eight that are not novel give the mean prompt of a super pair. A fixed list keeps each
# score independent of the other requested predicates, and trained weights depend on it.
REFERENCE_PREDICATES = (
    'on', 'wear', 'has', 'next to', 'sleep next to', 'sit next to', 'stand next to', 'park next',
    'above', 'behind', 'under', 'near', 'in', 'hold', 'with',
)  # fmt: skip


def list_reference_predicates(vocabulary: Vocabulary) -> list[str]:
    novel = set(map(canonicalize_predicate, vocabulary.novel_predicates))
    return [n for n in REFERENCE_PREDICATES if canonicalize_predicate(n) not in novel][:8] or [
        'and'
    ]


@MODELS.register_module()
class PromptAdapter(nn.Module):
    """Centers the prompts, then applies one linear layer for each prompt level.

    Without centering, "a person on a horse" and "a person under a horse" are nearly collinear.
    """

    region_center: Tensor

    def __init__(self, embed_dim: int, relation_dim: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.entity = nn.Linear(embed_dim, relation_dim, bias=False)
        self.region = nn.Linear(embed_dim, relation_dim, bias=False)
        self.register_buffer('region_center', torch.zeros(embed_dim))
        self.reference_predicates = list_reference_predicates(vocabulary)

    def fit(self, bank: EncodedBank, references: Tensor) -> None:
        """Fit to the trained predicates' prompts."""
        if len(bank.regions):
            self.region_center.copy_(bank.regions.float().mean(dim=0))

    def center_prompts(self, bank: EncodedBank, references: Tensor) -> EncodedBank:
        """``references`` [r, J or 1, d] are the entity prompts of ``reference_predicates``."""
        entity = F.normalize(bank.entity - references.mean(dim=0), dim=-1)
        regions = F.normalize(bank.regions - self.region_center.to(bank.regions), dim=-1)
        return replace(bank, entity=entity, regions=regions)

    def forward(self, bank: EncodedBank) -> EncodedBank:
        with torch.autocast(bank.entity.device.type, enabled=False):
            entity = F.normalize(self.entity(bank.entity), dim=-1)
            regions = F.normalize(self.region(bank.regions.float()), dim=-1)
        return replace(bank, entity=entity, regions=regions)
