"""The interface of relation heads: objects and pairs in, one feature for each pair out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmrahp.models.vocabulary import CompiledVocabulary
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary


@dataclass
class RelationInputs:
    """The objects of B images, and n ordered pairs of them in all.

    Attributes:
        objects: Each image's objects, as in ``Detections``. An object without pixels, from a
            labels-only sample, has no ``features``.
        pairs: Each image's subject and object indices, [pairs, 2].
        image_sizes: (width, height) of each input image, [B, 2].
        context: The detector's image-level features, with a leading batch axis.
    """

    objects: Sequence[InstanceData]
    pairs: Sequence[Tensor]
    image_sizes: Tensor
    vocabulary: CompiledVocabulary
    context: Any = None

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[SceneGraphSample],
        objects: Sequence[InstanceData],
        pairs: Sequence[Tensor],
        vocabulary: CompiledVocabulary,
        context: Any = None,
    ) -> Self:
        sizes = objects[0].bboxes.new_tensor([sample.img_shape[::-1] for sample in samples])
        return cls(objects, pairs, sizes, vocabulary, context)

    def gather(self, field: str) -> Tensor:
        """A field of the objects, for each pair's subject and object: [n, 2, ...]."""
        return torch.cat([item[field][pairs] for item, pairs in zip(self.objects, self.pairs)])

    def gather_normalized_boxes(self) -> Tensor:
        """Each pair's boxes [n, 2, 4] in 0..1."""
        return self.gather('bboxes') / self.image_sizes.repeat(1, 2)[self.get_image_ids(), None]

    def get_image_ids(self) -> Tensor:
        """The index of each pair's image, [n]."""
        return torch.cat([torch.full_like(pairs[:, 0], i) for i, pairs in enumerate(self.pairs)])


class RelationHead(nn.Module, ABC):
    """Its constructor may take ``in_channels``, ``vocabulary`` and ``encoder``.

    These are the width of the detector's object features, the names that it is trained with, and
    the config of the model's vision-language encoder.
    """

    out_dim: int

    def compile_vocabulary(self, vocabulary: Vocabulary) -> Any:
        """Compute what :meth:`forward` reads as ``inputs.vocabulary.embeddings``."""
        return None

    @abstractmethod
    def forward(self, inputs: RelationInputs) -> Any:
        """The features [n, out_dim] of all pairs, image by image."""
