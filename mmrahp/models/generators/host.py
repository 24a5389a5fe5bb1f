"""The base class of the paper's four hosts, and the handling of a pretrained detector."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from mmrahp.models.generators.two_stage import TwoStageGenerator
from mmrahp.registry import MODELS
from mmrahp.utils.errors import InputError


class PretrainedDetectorMixin(nn.Module):
    """Freezes and initializes ``detector``."""

    detector: Any
    frozen: Sequence[str] = ()
    backbone_weights: str | None = None

    def freeze_detector(self, frozen: Sequence[str]) -> None:
        modules = dict(self.detector.named_modules())
        if unknown := [name for name in frozen if name not in modules]:
            raise InputError(f'frozen: the detector has no submodule {", ".join(unknown)}')
        self.frozen = frozen
        for name in frozen:
            modules[name].requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Frozen modules stay in evaluation mode: fixed statistics, and no dropout."""
        super().train(mode)
        for name in self.frozen:
            self.detector.get_submodule(name).eval()
        return self

    def init_weights(self) -> None:
        super().init_weights()  # type: ignore[misc]
        if self.backbone_weights:
            self.detector.load_backbone(self.backbone_weights)

    @property
    def external_weights(self) -> dict[str, str] | None:
        """The backbone's repository on the Hub. A checkpoint omits the unchanged weights."""
        if not self.backbone_weights or Path(self.backbone_weights).exists():
            return None
        return dict(repository=self.backbone_weights, prefix='detector.backbone.')

    def adapt_pretrained(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename the weights of ``load_from``, which may be a bare MMDetection detector's."""
        if any(key.startswith('detector.') for key in weights):
            return dict(weights)
        return {f'detector.{key}': weight for key, weight in weights.items()}


@MODELS.register_module()
class Host(PretrainedDetectorMixin, TwoStageGenerator):
    """A :class:`TwoStageGenerator` with a pretrained detector and a choice of classifiers.

    Its own ``loss`` has no detection loss, so freeze the detector unless a subclass adds one.

    Args:
        detector: MMDetection's config without the number of classes. ``type`` names an adapter,
            and a subclass has a default for it.
        classifiers: Configs by name, such as ``native``, ``fixed_prompt`` and ``rahp``.
        classifier: The name of the one to use.
        frozen: The detector's submodules that do not train; ``''`` is all of it.
        backbone_weights: The Hugging Face name of ImageNet weights for a ResNet backbone.
        cache_crops: Keep the encoder's region features in the feature cache. Use it where boxes
            recur: with input boxes or a frozen detector, and few image sizes.
    """

    detector_type: ClassVar[str | None] = None

    def __init__(
        self,
        detector: dict,
        classifiers: Mapping[str, dict],
        classifier: str,
        frozen: Sequence[str] = (),
        backbone_weights: str | None = None,
        cache_crops: bool = False,
        **base: Any,
    ) -> None:
        if classifier not in classifiers:
            raise InputError(f'classifier {classifier!r} is not one of {", ".join(classifiers)}')
        detector = {'type': self.detector_type, **detector}
        super().__init__(detector=detector, classifier=classifiers[classifier], **base)
        self.classifier.cache_regions = cache_crops
        self.backbone_weights = backbone_weights
        self.freeze_detector(frozen)


def copy_missing_weights(weights: dict[str, Tensor], source: str, target: str) -> None:
    """Copy the weights under the prefix ``source`` to ``target``, unless it has its own."""
    for key in [key for key in weights if key.startswith(source)]:
        weights.setdefault(target + key.removeprefix(source), weights[key])
