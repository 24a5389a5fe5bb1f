"""The interface between an object detector and the rest of a scene-graph model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmrahp.models.vocabulary import Task
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary


class Detections(NamedTuple):
    """A detector's output for one image.

    Attributes:
        objects: ``bboxes`` [m, 4] in pixels of the input, ``labels`` and ``scores`` [m], and
            optionally ``features`` [m, feature_dim].
        context: Image-level features, for a relation head that is written for this detector.
    """

    objects: InstanceData
    context: Any = None


class Detector(nn.Module, ABC):
    """Its constructor may take ``vocabulary``, the names that it is trained with."""

    #: Whether it detects objects by any name, not only by those that it was trained on.
    open_vocabulary: ClassVar[bool] = False
    #: The defaults of the model's ``data_preprocessor``.
    data_preprocessor_cfg: ClassVar[Mapping[str, Any]] = dict(type='BaseDataPreprocessor')

    @property
    def feature_dim(self) -> int:
        """The width of the objects' ``features``; 0 if they have none."""
        return 0

    @property
    def batch_size(self) -> int:
        """The number of images with which :meth:`extract_features` is fastest."""
        return 1

    def set_feature_caching(self, enabled: bool) -> None:
        """Set whether :meth:`extract_features` reads and writes the feature cache, if it can."""

    def compile_vocabulary(self, vocabulary: Vocabulary, task: Task) -> Any:
        """Compute the ``queries`` that :meth:`detect` needs of the base names.

        At test time, the model marks no name as novel.
        """
        return None

    @abstractmethod
    def extract_features(self, images: Sequence[Tensor]) -> list[Any]:
        """RGB uint8 images [3, H, W] -> each one's features, which serve any vocabulary."""

    @abstractmethod
    def detect(
        self, features: Any, queries: Any, sample: SceneGraphSample, task: Task
    ) -> Detections:
        """Detect one image's objects, without modifying the detector or ``features``.

        In PredCls and SGCls the objects are ``sample.gt_instances``, in order; see
        :func:`get_input_objects`.
        """

    def compute_losses(
        self, features: Sequence[Any], samples: Sequence[SceneGraphSample]
    ) -> dict[str, Tensor]:
        """The detector's own losses on a batch, if it is trained with the relation head."""
        return {}


def get_input_objects(sample: SceneGraphSample, class_scores: Tensor | None = None) -> InstanceData:
    """The sample's boxes, with its labels (PredCls) or the best of ``class_scores`` [m, C].

    In PredCls, they keep the scores that they may have from another detector.
    """
    boxes, labels = sample.gt_instances.bboxes, sample.gt_instances.labels
    scores = sample.gt_instances.get('scores', boxes.new_ones(len(boxes)))
    if class_scores is not None:
        scores, labels = class_scores.max(dim=1)
    return InstanceData(bboxes=boxes, labels=labels, scores=scores)
