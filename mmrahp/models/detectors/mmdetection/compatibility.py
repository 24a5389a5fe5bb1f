"""Let MMDetection run without compiled operators, and on transformers 5.

Each patch is installed only where it is needed, so an OpenMMLab environment with
compiled operators and transformers 4 keeps its own results.
"""

import contextlib
import importlib
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchvision import ops

from mmrahp.models.detectors.mmdetection.pinned_bert import pin_bert_downloads


def install() -> None:
    """Install the patches that this environment needs, and import MMDetection's models."""
    # mmdet prints a line about an optional package to standard output, where results go.
    with contextlib.redirect_stdout(io.StringIO()):
        if importlib.util.find_spec('mmcv._ext') is None:
            _replace_operators()
        if int(transformers.__version__.split('.')[0]) >= 5:
            _adapt_language_models()
        importlib.import_module('mmdet.models')
    pin_bert_downloads()
    _disable_hub_kernels()
    _remove_device_syncs()
    # These warnings concern mmdet's use of torch, which a user cannot change.
    for message in ('To copy construct from a tensor', '.*upsample_bilinear', 'torch.meshgrid'):
        warnings.filterwarnings('ignore', message, UserWarning, r'mmdet\.|torch\.functional')
    warnings.filterwarnings('ignore', '.*does not support torch.bfloat16', module=r'mmcv\.')
    warnings.filterwarnings('ignore', category=DeprecationWarning, module=r'mm(cv|det)\.')


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress the progress bar and the table of unused weights that loading BERT prints."""
    logging = transformers.logging
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def _disable_hub_kernels() -> None:
    """On a GPU, transformers would download and run unpinned compiled kernels for BERT's GELU."""
    loader = importlib.import_module('mmdet.models.language_models.bert').HFBertModel
    loader.from_pretrained = partial(loader.from_pretrained, use_kernels=False)


def _remove_device_syncs() -> None:
    """Replace two Python loops that read a GPU tensor element by element."""
    bert: Any = importlib.import_module('mmdet.models.language_models.bert')
    attention: Any = importlib.import_module('mmcv.ops.multi_scale_deform_attn')
    generate_masks = bert.generate_masks_with_special_tokens_and_transfer_map
    attend = attention.multi_scale_deformable_attn_pytorch

    def generate_masks_on_cpu(tokenized: Any, special_tokens: list[int]) -> tuple[Tensor, Tensor]:
        token_ids = tokenized['input_ids']
        mask, position_ids = generate_masks({'input_ids': token_ids.cpu()}, special_tokens)
        return mask.to(token_ids.device), position_ids.to(token_ids.device)

    def attend_without_loop(value: Tensor, shapes: Tensor, *sampling: Tensor) -> Tensor:
        if value.is_cuda and os.environ.get('MMRAHP_TRITON') == '1':
            from mmrahp.models.detectors.mmdetection.deformable_attention import attend_deformably

            return attend_deformably(value, shapes, *sampling)
        return attend(value, shapes.tolist(), *sampling)

    bert.generate_masks_with_special_tokens_and_transfer_map = generate_masks_on_cpu
    attention.multi_scale_deformable_attn_pytorch = attend_without_loop


class _MissingOperators(ModuleType):
    """A stub of ``mmcv._ext``, so that an operator fails when called, not when imported."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('__'):
            raise AttributeError(name)

        def raise_not_implemented(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"'{name}' needs mmcv built with its compiled operators")

        return raise_not_implemented

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        boxes = boxes.float() + boxes.new_tensor([0, 0, offset, offset])
        return ops.nms(boxes, scores.float(), iou_threshold)


def _replace_operators() -> None:
    sys.modules['mmcv._ext'] = _MissingOperators('mmcv._ext')
    try:
        mmcv_ops = importlib.import_module('mmcv.ops')
    finally:
        # If it stayed in sys.modules, MMEngine would assume that the operators are compiled.
        del sys.modules['mmcv._ext']
    mmcv_ops.RoIAlign.forward = _roi_align
    mmcv_ops.ModulatedDeformConv2d.forward = _modulated_deform_conv

    # On CUDA, mmcv and mmdet call these two operators; on the CPU they have their own fallback.
    attention: Any = importlib.import_module('mmcv.ops.multi_scale_deform_attn')
    attention.MultiScaleDeformableAttnFunction = SimpleNamespace(
        apply=lambda value, shapes, _starts, locations, weights, _step: (
            attention.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)
        )
    )
    mmcv_ops.sigmoid_focal_loss = _sigmoid_focal_loss  # type: ignore[attr-defined]


def _roi_align(self: Any, features: Tensor, rois: Tensor) -> Tensor:
    if self.pool_mode != 'avg':
        raise NotImplementedError('max-pooling RoIAlign needs mmcv with its compiled operators')
    # torchvision has no bfloat16 kernel, for this or for deformable convolution.
    with torch.autocast(features.device.type, enabled=False):
        pooled = ops.roi_align(
            features.float(),
            rois.float(),
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
        )
    return pooled.to(features.dtype)


def _modulated_deform_conv(self: Any, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    height, width = (
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, padding, dilation, kernel, stride in zip(
            x.shape[2:],
            nn.modules.utils._pair(self.padding),
            self.dilation,
            self.kernel_size,
            self.stride,
            strict=True,
        )
    )

    def truncate_to_output(field: Tensor) -> Tensor:
        # GLIP passes offsets of a finer level than the output. The compiled operator reads the
        # prefix of each image's flat buffer, and GLIP's weights were trained that way.
        channels = field.shape[1]
        prefix = field.flatten(1)[:, : channels * height * width]
        return prefix.reshape(-1, channels, height, width).float()

    with torch.autocast(x.device.type, enabled=False):
        return ops.deform_conv2d(
            x.float(),
            truncate_to_output(offset),
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            truncate_to_output(mask),
        )


def _sigmoid_focal_loss(
    logits: Tensor, labels: Tensor, gamma: float, alpha: float, _weight: None, reduction: str
) -> Tensor:
    """Focal loss of logits [N, C] against labels [N], where the label C is the background."""
    targets = F.one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits)
    return ops.sigmoid_focal_loss(logits, targets, alpha, gamma, reduction)


def _adapt_language_models() -> None:
    from transformers import PreTrainedTokenizerBase, modeling_utils, pytorch_utils

    # mmdet imports this name from its former module, and silently drops BERT if that fails.
    vars(modeling_utils).setdefault(
        'apply_chunking_to_forward', pytorch_utils.apply_chunking_to_forward
    )
    if not hasattr(PreTrainedTokenizerBase, 'batch_encode_plus'):
        PreTrainedTokenizerBase.batch_encode_plus = PreTrainedTokenizerBase.__call__  # type: ignore[attr-defined]

    from mmdet.models.language_models.bert import BertEncoder
    from mmdet.models.utils.vlfuse_helper import BertAttention, BertEncoderLayer

    BertEncoderLayer.get_extended_attention_mask = _to_additive_mask
    BertAttention.forward = _bert_attention
    encode = BertEncoder.forward

    def encode_with_pair_masks(self: nn.Module, tokens: dict[str, Any]) -> dict[str, Tensor]:
        mask = tokens['attention_mask']
        if mask.dim() == 2:
            return encode(self, tokens)
        # transformers 5 takes a token-by-token mask only in its final, additive form.
        features = encode(self, {**tokens, 'attention_mask': _to_additive_mask(self, mask)})
        return {**features, 'masks': mask}

    BertEncoder.forward = encode_with_pair_masks


def _to_additive_mask(_module: nn.Module, mask: Tensor, *_unused: Any) -> Tensor:
    """Convert a mask [B, T] or [B, T, T], 1 where valid, to attention biases [B, 1, 1 or T, T]."""
    is_valid = mask[:, None, None] if mask.dim() == 2 else mask[:, None]
    # The lowest float16, so that the bias stays finite under any autocast.
    return (1 - is_valid.float()) * torch.finfo(torch.float16).min


def _bert_attention(self: Any, hidden: Tensor, mask: Tensor, *_: Any, **__: Any) -> tuple[Tensor]:
    return (self.output(self.self(hidden, mask)[0], hidden),)
