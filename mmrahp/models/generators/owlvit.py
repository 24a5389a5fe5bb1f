"""The two-stage model on frozen OWL-ViT."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmrahp.models.generators.two_stage import TwoStageGenerator
from mmrahp.registry import MODELS


@MODELS.register_module()
class OwlViTGenerator(TwoStageGenerator):
    """A :class:`TwoStageGenerator` whose ``detector`` is an ``OwlViTDetector``.

    ``adapter`` and ``cache_patches`` go to the detector, and ``paraphrases`` to the relation head.
    """

    independent_objects = True

    def __init__(
        self,
        detector: dict,
        adapter: dict | None = None,
        paraphrases: Mapping[str, Sequence[str]] | None = None,
        cache_patches: bool = False,
        **base: Any,
    ) -> None:
        self.paraphrases = paraphrases
        arguments = dict(
            type='OwlViTDetector',
            adapter=adapter,
            cache_patches=cache_patches,
            extra_objects=(base.get('defaults') or {}).get('extra_objects', ()),
        )
        super().__init__(detector=arguments | detector, **base)

    def get_head_arguments(self) -> dict[str, Any]:
        return super().get_head_arguments() | dict(paraphrases=self.paraphrases)
