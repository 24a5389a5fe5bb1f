"""The base class of the four adapters, and box conversion for the two DETRs."""

import copy
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import safetensors.torch
import torch
from mmcv.cnn.bricks.transformer import MultiheadAttention
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope
from torch import Tensor

from mmrahp.encoders.hub import resolve_model_file
from mmrahp.models.data_preprocessors.detector import IMAGENET_MEAN, IMAGENET_STD
from mmrahp.models.detectors.base import Detector
from mmrahp.models.detectors.mmdetection.compatibility import silence_transformers
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError


class FeatureMaps(NamedTuple):
    """One image's maps [1, c, H, W] for each level, and the (height, width) of its padded input."""

    maps: Sequence[Tensor]
    input_shape: tuple[int, ...]

    def get_maps(self, sample: SceneGraphSample) -> Sequence[Tensor]:
        """Return the maps, and give ``sample`` the shapes that MMDetection reads with them."""
        sample.set_metainfo(dict(batch_input_shape=self.input_shape, pad_shape=self.input_shape))
        return self.maps


class MMDetectionAdapter(Detector):
    """Makes the MMDetection model that follows it in a class's bases a ``Detector``.

    It takes that model's config, without the number of classes.
    """

    data_preprocessor_cfg: ClassVar[Mapping[str, Any]] = dict(
        type='DetectorDataPreprocessor', mean=IMAGENET_MEAN, std=IMAGENET_STD, pad_size_divisor=32
    )
    #: The key path of the config section that receives ``num_classes``.
    head_path: ClassVar[tuple[str, ...]] = ('bbox_head',)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # MMDetection's members are untyped.

    def __init__(self, vocabulary: Vocabulary, **cfg: Any) -> None:
        _validate_nms_types(cfg)
        cfg = ConfigDict(copy.deepcopy(cfg))
        reduce(getitem, self.head_path, cfg)['num_classes'] = len(vocabulary.objects)
        with DefaultScope.overwrite_default_scope('mmdet'), silence_transformers():
            super().__init__(**cfg)
        for module in self.modules():
            if isinstance(module, MultiheadAttention):
                module.attn.register_forward_pre_hook(_skip_attention_weights, with_kwargs=True)

    def preprocess_batch(
        self, images: Sequence[Tensor], samples: Sequence[SceneGraphSample]
    ) -> Tensor:
        """Normalize and pad the images to [B, 3, H, W], and give the samples that shape."""
        batch = self.data_preprocessor.preprocess_batch(images)
        shape = tuple(batch.shape[2:])
        for sample in samples:
            sample.set_metainfo(dict(batch_input_shape=shape, pad_shape=shape))
        return batch

    def extract_features(self, images: Sequence[Tensor]) -> list[FeatureMaps]:
        batches = (self.preprocess_batch([image], []) for image in images)
        return [FeatureMaps(self.extract_feat(batch), tuple(batch.shape[2:])) for batch in batches]

    def load_backbone(self, repository: str) -> None:
        """Load a timm ResNet's ImageNet weights, whose keys equal those of MMDetection's ResNet."""
        try:
            weights = safetensors.torch.load_file(
                resolve_model_file(repository, 'model.safetensors')
            )
        except InputError as error:
            raise InputError(
                f'model.backbone_weights: {error}. To start from a random backbone, '
                'set model.backbone_weights=None'
            ) from error
        state = self.backbone.state_dict()
        if any(key not in weights or weights[key].shape != state[key].shape for key in state):
            raise InputError(
                f'backbone_weights: {repository} does not match model.detector.backbone'
            )
        self.backbone.load_state_dict({key: weights[key] for key in state})


def _skip_attention_weights(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """mmcv discards the weights, and requesting them rules out the GPU's fused kernels."""
    return args, {**kwargs, 'need_weights': kwargs['query'].is_cpu}


def _validate_nms_types(cfg: Any) -> None:
    """mmcv passes ``nms.type`` to ``eval``, and ``cfg`` may come from an untrusted checkpoint."""
    if not isinstance(cfg, Mapping):
        return
    nms_type = (cfg.get('nms') or {}).get('type', 'nms')
    if nms_type not in ('nms', 'soft_nms'):
        raise InputError(f"the detector's NMS type is {nms_type!r}; expected 'nms' or 'soft_nms'")
    for value in cfg.values():
        _validate_nms_types(value)


def denormalize_boxes(boxes: Tensor, img_shape: tuple[int, int]) -> Tensor:
    """Normalized (cx, cy, w, h) [..., 4] -> (x1, y1, x2, y2) in pixels of the input."""
    height, width = img_shape
    size = torch.tensor([width, height, width, height]).to(boxes.device, non_blocking=True)
    return bbox_cxcywh_to_xyxy(boxes.float()) * size
