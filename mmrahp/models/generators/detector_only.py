"""Training the detectors that PE-NET and SGTR+ start from."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from mmengine.model import BaseModel
from torch import Tensor

from mmrahp.models.detectors.mmdetection.detr import convert_transformers_weights
from mmrahp.models.generators.host import PretrainedDetectorMixin
from mmrahp.models.generators.two_stage import build_detector
from mmrahp.registry import MODELS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

DETECTOR_TYPES = {'faster_rcnn': 'FasterRCNNAdapter', 'detr': 'DETRAdapter'}


@MODELS.register_module()
class DetectorOnly(PretrainedDetectorMixin, BaseModel):
    """Trains a detector with MMDetection's losses. Its checkpoint is a host's ``load_from``."""

    def __init__(
        self,
        vocabulary: Mapping[str, Sequence[str]],
        kind: Literal['faster_rcnn', 'detr'],
        detector: dict,
        backbone_weights: str | None = None,
        data_preprocessor: dict | None = None,
    ) -> None:
        super().__init__()
        self.vocabulary = Vocabulary.from_dict(vocabulary)
        detector = {'type': DETECTOR_TYPES[kind], **detector}
        self.detector = build_detector(detector, self.vocabulary, data_preprocessor)
        self.data_preprocessor = self.detector.data_preprocessor
        self.backbone_weights = backbone_weights

    def adapt_pretrained(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return super().adapt_pretrained(convert_transformers_weights(weights, self.vocabulary))

    def set_vocabulary(self, vocabulary: Mapping[str, Sequence[str]]) -> None:
        """Raise unless the test set's class ids equal the detector's."""
        if Vocabulary.from_dict(vocabulary).object_ids != self.vocabulary.object_ids:
            raise InputError(
                "the test set's object classes, or their order, differ from the detector's"
            )

    def forward(
        self, inputs: list[Tensor], data_samples: list[SceneGraphSample], mode: str = 'tensor'
    ) -> Any:
        batch = self.detector.preprocess_batch(inputs, data_samples)
        if mode == 'tensor':
            return self.detector.extract_feat(batch)
        return self.detector(batch, data_samples, mode)
