"""Fit the weights of a CalibratedOwlViTDetector on COCO's and VRD's boxes.

The correction of the trained names is copied from a model; only the calibrator is fitted. The
VRD images must not be those that trained the correction, which overfits them: use the output of
dataset_converters/vrd_from_coco.py. Both datasets need full-size images.
"""

import argparse
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from mmengine import Config
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou
from tqdm import tqdm

from mmrahp.datasets.formats.detect import open_reader
from mmrahp.datasets.validation import ValidationReport
from mmrahp.encoders.owlvit import Patches
from mmrahp.engine.checkpoint import read_weights_file
from mmrahp.models.detectors.owlvit_calibrated import CalibratedOwlViTDetector
from mmrahp.registry import DETECTORS
from mmrahp.structures.photos import load_image
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.outputs import OutputGuard

CONFIG_DIRECTORY = Path(__file__).parents[1] / 'configs'
MATCH_IOU = 0.5
# A subclass within this margin of the best one's logit is neither positive nor negative.
SUBCLASS_MARGIN = 1.0
# Negative candidates below this initial logit are subsampled, and reweighted to compensate.
EASY_NEGATIVE_LOGIT = -4.5
EASY_NEGATIVE_RATE = 0.05
# The final scaling is fitted on the detections that reach this score.
MIN_SCALING_SCORE = 0.05


class AnnotatedImage(NamedTuple):
    """``boxes`` [n, 4] are in 0..1, and ``names`` are their n class names."""

    patches: Patches
    boxes: Tensor
    names: list[str]


class QuerySet:
    """A dataset's class names with their synonyms and subclasses, and the absent names."""

    def __init__(
        self, detector: CalibratedOwlViTDetector, class_names: Iterable[str], cfg: Config
    ) -> None:
        groups = {name: group for group in cfg.synonyms for name in group}
        self.synonyms = {name: groups.get(name, [name]) for name in class_names}
        self.subclasses = {k: v for k, v in cfg.subclasses.items() if k in self.synonyms}
        lists = chain(self.synonyms.values(), *self.subclasses.values(), [cfg.absent_objects])
        self.names = list(dict.fromkeys(chain.from_iterable(lists)))
        self.queries: Any = detector.compile_vocabulary(Vocabulary(self.names, ()), 'sgdet')

    def label_boxes(self, image: AnnotatedImage) -> Tensor:
        """Return [names, boxes]: 1 where a box has the name, -1 where unknown, otherwise 0."""
        labels = torch.zeros(len(self.names), len(image.boxes))
        logits = image.patches.logits(self.queries.vectors).cpu()
        ious = box_iou(image.boxes, image.patches.boxes.cpu())
        for box_index, name in enumerate(image.names):
            labels[[self.names.index(synonym) for synonym in self.synonyms[name]], box_index] = 1
            is_matched = ious[box_index] >= ious[box_index].max().clamp(max=MATCH_IOU)
            # Reversed, so that the first list decides for a name that is in several.
            for subclasses in reversed(self.subclasses.get(name, ())):
                ids = [self.names.index(subclass) for subclass in subclasses]
                scores = logits[is_matched][:, ids].amax(dim=0)
                labels[ids, box_index] = -(scores > scores.max() - SUBCLASS_MARGIN).float()
                labels[ids[scores.argmax()], box_index] = 1
        return labels


def load_images(
    detector: CalibratedOwlViTDetector,
    path: Path,
    format_name: str,
    **reader_options: Any,
) -> tuple[list[str], list[AnnotatedImage]]:
    """Return a dataset's class names, and its images."""
    report = ValidationReport()
    table = open_reader(path, format_name, reader_options).read(report)
    report.raise_errors()
    class_names = [normalize_name(name) for name in table.vocabulary.objects]
    images = []
    for annotation in tqdm(table, desc=path.name, disable=None):
        image = load_image(annotation.image)
        [patches] = detector.extract_features([torch.from_numpy(np.array(image)).permute(2, 0, 1)])
        boxes = torch.tensor(annotation.boxes / (image.size * 2), dtype=torch.float32)
        images.append(AnnotatedImage(patches, boxes, [class_names[i] for i in annotation.labels]))
    return class_names, images


def assign_targets(ious: Tensor, labels: Tensor) -> Tensor:
    """Match each name's candidates, best first, with the ground truth.

    Args:
        ious: The IoU [names, candidates, boxes] of candidates and ground-truth boxes.
        labels: The result of `QuerySet.label_boxes`.

    Returns:
        [names, candidates]: 1 for a box's first match, 0 for no match, and -1 (ignored) for
        later matches, which NMS removes, and for boxes whose label is unknown.
    """
    matches = (ious >= MATCH_IOU) & (labels != 0)[:, None]
    is_positive = (matches & (matches.cumsum(dim=1) == 1) & (labels == 1)[:, None]).any(dim=2)
    return torch.where(is_positive, 1.0, -matches.any(dim=2).float())


def build_examples(
    detector: CalibratedOwlViTDetector, query_set: QuerySet, images: Sequence[AnnotatedImage]
) -> tuple[Tensor, ...]:
    """Return the candidates' features [n, d], targets [n] and loss weights [n]."""
    examples = []
    for image in images:
        candidates = detector.adapter.compute_candidates(image.patches, query_set.queries)
        initial_logits, patch_indices, features = (tensor.cpu() for tensor in candidates)
        ious = box_iou(image.patches.boxes.cpu(), image.boxes)[patch_indices]
        targets = assign_targets(ious, query_set.label_boxes(image))
        is_easy = (targets == 0) & (initial_logits.gather(1, patch_indices) < EASY_NEGATIVE_LOGIT)
        rates = torch.where(is_easy, EASY_NEGATIVE_RATE, 1.0)
        is_kept = (targets >= 0) & (torch.rand_like(rates) < rates)
        examples.append((features[is_kept], targets[is_kept], 1 / rates[is_kept]))
    return tuple(map(torch.cat, zip(*examples)))


def fit_calibrator(
    calibrator: nn.Sequential,
    coco_examples: Sequence[Tensor],
    vrd_examples: Sequence[Tensor],
    step_count: int,
    batch_size: int,
    learning_rate: float,
    weight_decay: float,
    vrd_weight: float,
) -> None:
    """Minimize the binary cross-entropy on two results of `build_examples`."""
    features, targets, weights = map(torch.cat, zip(coco_examples, vrd_examples))
    is_vrd = torch.arange(len(targets)) >= len(coco_examples[1])
    weights = torch.where(is_vrd, vrd_weight * weights, weights)
    std, mean = torch.std_mean(features, dim=0)
    std = std.clamp(min=1e-3)
    features = (features - mean) / std
    # VRD annotates only the objects of its relations; this offset absorbs the missing boxes.
    vrd_offset = torch.zeros((), requires_grad=True)
    parameters = [*calibrator.requires_grad_().parameters(), vrd_offset]
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for rows in torch.randint(len(targets), (step_count, batch_size)):
        logits = calibrator(features[rows])[:, 0] + vrd_offset * is_vrd[rows]
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, targets[rows], weights[rows]).backward()
        optimizer.step()
        scheduler.step()
    # The standardization is folded into the first layer.
    first_layer: Any = calibrator.requires_grad_(False)[0]
    first_layer.weight /= std
    first_layer.bias -= first_layer.weight @ mean


def fit_score_scaling(
    detector: CalibratedOwlViTDetector, query_set: QuerySet, images: Sequence[AnnotatedImage]
) -> None:
    """Fit Platt scaling on the detections after NMS, and fold it into the last layer.

    NMS keeps the maximum of several scores, which the loss on single candidates does not model.
    """
    adapter, examples = detector.adapter, []
    for image in images:
        labels = query_set.label_boxes(image)
        logits = adapter(image.patches, query_set.queries).cpu()
        # One name at a time, so that `max_objects` does not bias the sample.
        for name_id in (logits.amax(dim=0).sigmoid() >= MIN_SCALING_SCORE).nonzero():
            boxes, _, scores = adapter.select(logits[:, name_id], image.patches.boxes.cpu())
            [targets] = assign_targets(box_iou(boxes, image.boxes)[None], labels[name_id])
            is_kept = (targets >= 0) & (scores >= MIN_SCALING_SCORE)
            examples.append((scores[is_kept].logit(1e-6), targets[is_kept]))
    if not examples:
        raise InputError(f'no detection reaches a score of {MIN_SCALING_SCORE}; check the boxes')
    logits, targets = map(torch.cat, zip(*examples))
    log_scale, offset = parameters = [torch.zeros((), requires_grad=True) for _ in range(2)]
    optimizer = torch.optim.LBFGS(parameters, line_search_fn='strong_wolfe')

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        scaled = logits * log_scale.exp() + offset
        loss = F.binary_cross_entropy_with_logits(scaled, targets, reduction='sum')
        loss = loss + log_scale**2 + offset**2  # The penalty bounds them on separable data.
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    last_layer: Any = adapter.calibrator[-1]
    last_layer.weight.mul_(log_scale.exp().item())
    last_layer.bias.mul_(log_scale.exp().item()).add_(offset.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'coco', type=Path, help='instances_train2017.json, or a directory in YOLO format'
    )
    parser.add_argument('vrd', type=Path, help="vrd_from_coco.py's annotations_train.json")
    parser.add_argument('--coco-image-dir', metavar='DIR', help="COCO's full-size train2017")
    parser.add_argument(
        '--only',
        metavar='FILE',
        default=CONFIG_DIRECTORY / '_base_/names/coco_calibration_images.txt',
        help='the file names of the images to use in both datasets (default: %(default)s)',
    )
    parser.add_argument(
        '--config', default=CONFIG_DIRECTORY / 'rahp/detectors/owlvit_calibration.py'
    )
    parser.add_argument('--out', required=True, help="the detector's state dict, as .safetensors")
    parser.add_argument('--overwrite', action='store_true', help='replace an existing --out')
    args = parser.parse_args()
    if not Path(args.config).is_file():
        raise InputError(f'{args.config}: no such file')
    cfg = Config.fromfile(args.config)
    guard = OutputGuard(args.overwrite, inputs=[args.coco, args.vrd, cfg.correction_from])
    guard.check(args.out, ['.safetensors'])

    torch.manual_seed(0)
    detector = DETECTORS.build(dict(cfg.detector, cache_patches=True)).eval()
    weights = read_weights_file(cfg.correction_from)['state_dict']
    detector.adapter.correction_weight.copy_(weights['detector.adapter.correction_weight'])
    coco_format = 'yolo' if args.coco.is_dir() else 'coco'
    coco_names, coco_images = load_images(
        detector, args.coco, coco_format, image_dir=args.coco_image_dir, only=args.only
    )
    vrd_names, vrd_images = load_images(detector, args.vrd, 'vrd', only=args.only)
    coco_queries = QuerySet(detector, coco_names, cfg)
    coco_examples = build_examples(detector, coco_queries, coco_images)
    vrd_examples = build_examples(detector, QuerySet(detector, vrd_names, cfg), vrd_images)
    fit_calibrator(detector.adapter.calibrator, coco_examples, vrd_examples, **cfg.fit)
    fit_score_scaling(detector, coco_queries, coco_images)
    with guard.open(args.out, 'wb') as file:
        file.write(safetensors.torch.save(detector.state_dict()))
    print(f'Wrote {args.out}')


if __name__ == '__main__':
    with exit_on_input_error('calibrate_detector.py'):
        main()
