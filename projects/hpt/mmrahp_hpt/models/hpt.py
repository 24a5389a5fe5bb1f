"""HPT (Wang et al., AAAI 2024): each prompted encoder is scored against the other, frozen one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmrahp.registry import MODELS
from mmrahp.utils.cuda_graphs import CudaGraphCache
from mmrahp.utils.errors import InputError

from ..backbone.clip import Backbone
from ..language.knowledge import ClassSet
from .base import PromptClassifier, create_prompts


@MODELS.register_module()
class PromptedImageEncoder(nn.Module):
    """CLIP's image encoder with ``length`` learned tokens in every block."""

    def __init__(self, backbone: Backbone, length: int = 2) -> None:
        super().__init__()
        self.backbone = backbone
        width, depth = backbone.image.width, backbone.image.transformer.depth
        self.visual_input = create_prompts(length, width)
        self.visual_deep = create_prompts(depth - 1, length, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Embedded images [B, L, D] -> unit features [B, d]."""
        return self.backbone.image(tokens, [self.visual_input, *self.visual_deep])


@MODELS.register_module()
class DualPathHead(nn.Module):
    """Averages the logits [B, C] of the two paths, and trains each path and their mean.

    Args:
        average: ``'logits'``, as in the reference implementation, or ``'probabilities'``, as in
            the paper.
    """

    def __init__(self, average: str = 'logits') -> None:
        super().__init__()
        if average not in ('logits', 'probabilities'):
            raise InputError(f"average is {average!r}, not 'logits' or 'probabilities'")
        self.average = average

    def forward(self, image_logits: Tensor, text_logits: Tensor) -> Tensor:
        if self.average == 'logits':
            return (image_logits + text_logits) / 2
        return torch.logaddexp(image_logits.log_softmax(1), text_logits.log_softmax(1)) - math.log(
            2
        )

    def loss(self, image_logits: Tensor, text_logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return dict(
            loss_joint=F.cross_entropy(self(image_logits, text_logits), labels),
            loss_image=F.cross_entropy(image_logits, labels),
            loss_text=F.cross_entropy(text_logits, labels),
        )


@MODELS.register_module()
class HPT(PromptClassifier):
    """Hierarchical prompt tuning.

    Args:
        text_encoder: The config of a :class:`HierarchicalTextEncoder`.
        image_encoder: The config of a :class:`PromptedImageEncoder`.
        head: The config of a :class:`DualPathHead`.
        backbone: The arguments of :func:`get_backbone`.
    """

    def __init__(
        self, text_encoder: dict, image_encoder: dict, head: dict, backbone: dict | None = None
    ) -> None:
        super().__init__(backbone, text_encoder)
        self.image_encoder = self.build_component(image_encoder)
        self.head = MODELS.build(head)
        self.cuda_graphs = CudaGraphCache()

    def set_classes(self, classes: ClassSet) -> None:
        if classes is not self.classes:
            self.cuda_graphs = CudaGraphCache()
        super().set_classes(classes)

    def compute_path_logits(
        self, images: Tensor, graph_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits [B, C] of the prompted-image path, and of the prompted-text path.

        Args:
            graph_indices: Each class's graph [C], in place of the text encoder's own choice.
        """
        tokens, encoder = self.backbone.image.embed(images), self.text_encoder
        image_logits = self.compute_logits(self.image_encoder(tokens), encoder.frozen_features)
        frozen_features = self.encode_frozen_images(images, tokens)
        classes = (
            self.get_class_features() if graph_indices is None else encoder.encode(graph_indices)
        )
        return image_logits, self.compute_logits(frozen_features, classes)

    def logits(self, images: Tensor) -> Tensor:
        return self.head(*self.compute_path_logits(images))

    def loss(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        encoder = self.text_encoder
        if not (self.training and encoder.sequences.fits_one_batch(len(encoder.frozen_features))):
            return self.head.loss(*self.compute_path_logits(images), labels)
        indices = encoder.sample_graph_indices()
        logits = self.cuda_graphs.run(self, self.compute_path_logits, images, indices)
        return self.head.loss(*logits, labels)
