"""The base class of prompt-tuned classifiers."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmrahp.encoders.base import EncoderModule
from mmrahp.registry import MODELS

from ..backbone.clip import get_backbone
from ..language.knowledge import ClassSet

PROMPT_STD = 0.02


def create_prompts(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * PROMPT_STD)


class PromptClassifier(EncoderModule, BaseModel):
    """Frozen CLIP and a few learned tensors, none of which depends on the classes.

    Call :meth:`set_classes` before use; under the Runner, ``ClassSetHook`` does.

    Args:
        backbone: The arguments of :func:`get_backbone`.
        text_encoder: The config of the learned text encoder, or None.

    Attributes:
        cache_images: Whether frozen CLIP's features of test images are cached on disk.
    """

    def __init__(self, backbone: dict | None = None, text_encoder: dict | None = None) -> None:
        super().__init__()
        self._backbone_cfg = dict(backbone or {})
        self.backbone = get_backbone(**self._backbone_cfg)
        self.encoder = self.backbone.clip
        self.text_encoder: Any = self.build_component(text_encoder) if text_encoder else None
        self.classes: ClassSet | None = None
        self.cache_images = False
        self._test_features: Tensor | None = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """When ``encoder`` changes device, replace the backbone and encode the classes again."""
        super()._apply(fn, recurse)
        if self.encoder.device != self.backbone.device:
            backbone: Any = get_backbone(**self._backbone_cfg, device=self.encoder.device)
            for module in self.modules():
                if hasattr(module, 'backbone'):
                    module.backbone = backbone
            if classes := self.classes:
                self.classes = None
                self.set_classes(classes)
        return self

    def build_component(self, cfg: dict) -> Any:
        return MODELS.build(dict(cfg), default_args=dict(backbone=self.backbone))

    def check_classes(self, classes: ClassSet) -> None:
        """Raise the errors of :meth:`set_classes` without encoding ``classes``."""
        self.backbone.clip.tokenize_texts(classes.format_prompts())
        if self.text_encoder:
            self.text_encoder.tokenize(classes)

    def set_classes(self, classes: ClassSet) -> None:
        """Encode ``classes``, which the logits then index."""
        if classes is self.classes:
            return
        # This precedes any assignment, so that an error leaves the previous classes intact.
        states = self.backbone.encode_hidden_states(classes.format_prompts())[:, -1]
        if self.text_encoder:
            self.text_encoder.set_classes(classes)
        self.template_features = self.backbone.text.project(states)
        self.classes, self._test_features = classes, None

    def train(self, mode: bool = True) -> PromptClassifier:
        # The weights may have changed since the last evaluation.
        self._test_features = None
        return super().train(mode)

    def get_class_features(self) -> Tensor:
        """The learned text encoder's unit features [C, d], cached in evaluation mode."""
        if self.training:
            return self.text_encoder()
        if self._test_features is None:
            with torch.no_grad():
                self._test_features = self.text_encoder()
        return self._test_features

    def encode_frozen_images(self, images: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Frozen CLIP's unit features [B, d]. ``tokens`` are the images, if already embedded."""
        if self.cache_images and not self.training:
            return self.backbone.cached_image_features(images)
        tower = self.backbone.image
        return tower.encode(images) if tokens is None else tower(tokens)

    def compute_logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        """[B, d] and [C, d] -> logits [B, C]."""
        return self.backbone.logit_scale * image_features @ text_features.T

    def compute_zero_shot_logits(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.encode_frozen_images(images), self.template_features)

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """uint8 RGB images [B, 3, H, W] -> [B, C]."""

    def loss(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return dict(loss=F.cross_entropy(self.logits(images), labels))

    def predict(self, images: Tensor) -> list[dict[str, int]]:
        """Each image's label, by this model and by zero-shot CLIP."""
        labels = self.logits(images).argmax(dim=1).tolist()
        zero_shot_labels = self.compute_zero_shot_logits(images).argmax(dim=1).tolist()
        return [dict(label=a, zero_shot_label=b) for a, b in zip(labels, zero_shot_labels)]

    def forward(self, inputs: Tensor, labels: Tensor | None = None, mode: str = 'tensor') -> Any:
        """MMEngine's three modes: ``'loss'``, ``'predict'`` and ``'tensor'`` (the logits)."""
        if self.classes is None:
            raise RuntimeError('call set_classes() first, or add ClassSetHook to custom_hooks')
        # The backbone chooses its own precision, and logits near 30 need float32.
        with torch.autocast(inputs.device.type, enabled=False):
            if mode == 'tensor':
                return self.logits(inputs)
            if mode == 'predict':
                return self.predict(inputs)
            if mode == 'loss' and labels is not None:
                return self.loss(inputs, labels)
        raise ValueError(f"mode {mode!r} is not 'tensor', 'predict', or 'loss' with labels")
