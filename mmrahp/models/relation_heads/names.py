"""Text embeddings of object names, as the input of a relation head."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.base import EncoderModule, build_encoder
from mmrahp.models.vocabulary import MemoizingModule
from mmrahp.prompts.neighbors import encode_names
from mmrahp.prompts.super_entities import assign_super_entities, read_super_entity_map
from mmrahp.structures.vocabulary import Vocabulary, normalize_name

PARAPHRASE_PROBABILITY = 0.4
# CLIP embeds "pedestrian" nearer to "street" than to "person", so a novel name is interpolated
# toward its super entity by this weight.
SUPER_ENTITY_WEIGHT = 0.75


class NameEncoder(MemoizingModule, EncoderModule):
    """Text embeddings minus the mean of the trained names, normalized.

    Args:
        paraphrases: Synonyms of object names, which training substitutes at random.
    """

    center: Tensor

    def __init__(
        self, vocabulary: Vocabulary, paraphrases: Mapping[str, Sequence[str]], encoder: dict | None
    ) -> None:
        super().__init__()
        self.encoder = build_encoder(encoder)
        self.base_objects = vocabulary.base_objects
        self.paraphrases = [
            paraphrases.get(normalize_name(name), ()) if name in self.base_objects else ()
            for name in vocabulary.objects
        ]
        self.register_buffer('center', torch.zeros(self.encoder.embed_dim))

    def init_weights(self) -> None:
        # The extra name keeps a single class from being its own center.
        self.center.copy_(self._encode(['thing', *self.base_objects]).mean(dim=0))
        self.clear_memo()

    def _encode(self, names: Sequence[str]) -> Tensor:
        return encode_names(list(map(normalize_name, names)), self.encoder).to(self.center.device)

    def embed_names(self, names: Sequence[str]) -> Tensor:
        """Unit embeddings [len(names), d]. In training, those of the paraphrases follow."""
        return self.memoize(names, lambda: F.normalize(self._embed(names) - self.center, dim=1))

    def _embed(self, names: Sequence[str]) -> Tensor:
        if self.training:
            return self._encode([*names, *(word for words in self.paraphrases for word in words)])
        trained = set(map(normalize_name, self.base_objects))
        novel = [name for name in names if normalize_name(name) not in trained]
        super_entities = assign_super_entities(novel, read_super_entity_map('coarse'), self.encoder)
        targets = [super_entities[n] if super_entities.get(n) in trained else n for n in names]
        own, target = self._encode([*names, *targets]).tensor_split([len(names)])
        return own.lerp(target, SUPER_ENTITY_WEIGHT)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The result of :meth:`embed_names` and ``labels`` [m] -> [m, d]."""
        if self.training:
            counts = labels.new_tensor([len(words) for words in self.paraphrases])
            starts = len(counts) + counts.cumsum(0) - counts
            chance, choice = torch.rand(2, len(labels), device=labels.device)
            is_replaced = (chance < PARAPHRASE_PROBABILITY) & (counts[labels] > 0)
            rows = starts[labels] + (choice * counts[labels]).long()
            labels = torch.where(is_replaced, rows, labels)
        return embeddings[labels]
