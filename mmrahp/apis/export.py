"""Export a model to ONNX, from pixels to scored triplets, with its names built in."""

import copy
import io
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.inputs import Names
from mmrahp.encoders.owlvit import OwlViT
from mmrahp.models.detectors.owlvit import OwlViTDetector
from mmrahp.models.generators.two_stage import TwoStageGenerator
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.relation_heads.region import RegionHead
from mmrahp.registry import ENCODERS
from mmrahp.structures.names import read_names
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import atomic_write

FORMAT_VERSION = 1
MAX_PREDICATES = 2000  # every pair's prompts are in memory at once
_OPSET = 18  # the first whose Resize antialiases
_OBJECT_OUTPUTS = ('boxes', 'labels', 'object_scores')
_RELATION_OUTPUTS = ('pairs', 'predicates', 'scores', 'predicate_scores')


def export_onnx(
    inferencer: SceneGraphInferencer,
    path: str | Path,
    objects: Names | None = None,
    predicates: Names | None = None,
) -> None:
    """Write the model, in float32, as one ONNX file. See docs/onnx.md for its inputs and outputs.

    Args:
        inferencer: One on the CPU, which no other thread is using.
        objects, predicates: The names to build in; the inferencer's own by default.
    """
    model, own = inferencer.model, inferencer.vocabulary
    _validate_exportable(inferencer)
    vocabulary = Vocabulary(
        own.objects if objects is None else read_names(objects),
        own.predicates if predicates is None else read_names(predicates),
    )
    if len(vocabulary.predicates) > MAX_PREDICATES:
        raise InputError(f'more than {MAX_PREDICATES:,} predicates, the limit of an export')
    # Opened first, so that an unwritable path fails before the export.
    with atomic_write(path, 'wb') as file:
        exported = onnx.load_from_string(_trace(_PixelsToTriplets(model, vocabulary).eval()))
        metadata = dict(
            format_version=FORMAT_VERSION,
            objects=vocabulary.objects,
            predicates=vocabulary.predicates,
            threshold=inferencer.threshold,
        )
        onnx.helper.set_model_props(exported, {k: json.dumps(v) for k, v in metadata.items()})
        file.write(exported.SerializeToString())


def _validate_exportable(inferencer: SceneGraphInferencer) -> None:
    model = inferencer.model
    if inferencer.detector:
        raise InputError(f"an export has the model's own detector, not {inferencer.detector.name}")
    if not isinstance(getattr(model, 'detector', None), OwlViTDetector):
        raise InputError(f'only OWL-ViT models can be exported, not a {type(model).__name__}')
    classifier = model.classifier
    if getattr(classifier, 'selects_with_union', 0) or not getattr(
        classifier, 'fixed_super_pair', 1
    ):
        raise InputError("an export needs select_with='relation' and super_pair='labels'")
    if inferencer.device.type != 'cpu':
        raise InputError("an export needs an inferencer with device='cpu'")


class _PixelsToTriplets(nn.Module):
    """The generator's own steps, on plain tensors."""

    def __init__(self, model: TwoStageGenerator, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        with torch.no_grad():
            self.vocabulary = model.compile_vocabulary(vocabulary, 'sgdet')
        # Its own networks, since the shared ones may be quantized or in oneDNN's layout.
        detector, cpu = model.detector, torch.device('cpu')
        self.encoder = None
        if isinstance(model.relation_head, RegionHead):
            cfg = {**model.encoder.cfg, 'precision': 'float32', 'device': cpu}
            self.encoder = self.model.relation_head.encoder = ENCODERS.build(cfg)
        self.network = OwlViT(detector.name, 'float32', cpu, detector.grid)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """RGB, uint8 [H, W, 3] -> the objects, and each ordered pair's best triplet, best first."""
        model, vocabulary = self.model, self.vocabulary
        size = torch.stack([torch.as_tensor(image.shape[axis]) for axis in (1, 0)]).float()
        image = image.permute(2, 0, 1)
        patches = self.network.encode_image(image)
        tokens = self.encoder and self.encoder.extract_tokens([image])[0]
        objects = model.detector.detect_objects(patches, vocabulary.queries, size.repeat(2))
        pairs = model.select_pairs(objects)
        batch = model.relate([], RelationInputs([objects], [pairs], size[None], vocabulary, tokens))
        own, predicates = model.classifier.probabilities(model.classifier.predict(batch)).max(dim=1)
        scores = own * objects.scores[pairs[:, 0]] * objects.scores[pairs[:, 1]]
        scores, order = scores.sort(descending=True)
        relations = pairs[order], predicates[order], scores, own[order]
        return objects.bboxes, objects.labels, objects.scores, *relations


def _trace(module: _PixelsToTriplets) -> bytes:
    """Trace with TorchScript, which follows shapes that depend on the data and takes seconds."""
    torch.onnx.register_custom_op_symbolic('aten::asinh', lambda g, x: g.op('Asinh', x), _OPSET)
    for name, mode in (('bicubic', 'cubic'), ('bilinear', 'linear')):
        resize = partial(_resize, mode)
        torch.onnx.register_custom_op_symbolic(f'aten::_upsample_{name}2d_aa', resize, _OPSET)
    image, file = torch.zeros(48, 64, 3, dtype=torch.uint8), io.BytesIO()
    # The tracer warns of each size that it takes as fixed: here, those of the vocabulary.
    with warnings.catch_warnings(action='ignore'), torch.no_grad():
        with torch.backends.mkldnn.flags(enabled=False):
            module(image)  # loads the weights in the layout that can be traced
        torch.onnx.export(
            module,
            (image,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=['photo'],
            output_names=[*_OBJECT_OUTPUTS, *_RELATION_OUTPUTS],
            dynamic_axes={
                'photo': {0: 'height', 1: 'width'},
                **{name: {0: 'objects'} for name in _OBJECT_OUTPUTS},
                **{name: {0: 'relations'} for name in _RELATION_OUTPUTS},
            },
        )
    return file.getvalue()


def _resize(mode: str, graph: Any, image: Any, size: Any, *_: Any) -> Any:
    """Pillow's antialiasing filter as an ONNX operator."""
    leading_sizes = graph.op('Constant', value_t=torch.tensor([1, 3]))
    absent = graph.op('prim::Constant').setType(torch._C.OptionalType.ofTensor())
    sizes = graph.op('Concat', leading_sizes, size, axis_i=0)
    attributes = dict(mode_s=mode, cubic_coeff_a_f=-0.5, antialias_i=1, exclude_outside_i=1)
    return graph.op('Resize', image, absent, absent, sizes, **attributes)
