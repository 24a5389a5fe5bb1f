"""Scoring predictions and opening a dataset, at Visual Genome's size, on seeded random graphs."""

import json
import logging
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from benchmarks.harness import Row, run_command, time_in_turn

from mmrahp.datasets.formats.writers import write_vg150
from mmrahp.datasets.table import AnnotationTable
from mmrahp.structures.vocabulary import Vocabulary

KS = (20, 50, 100)
VOCABULARY = Vocabulary([f'object {i}' for i in range(150)], [f'predicate {i}' for i in range(50)])


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        rows = [_time_evaluation(Path(name), count) for count in (260, 26_000, 260_000)]
        rows[2].check += f'; {rows[2].seconds / rows[1].seconds:.1f} times as long as 26,000'
        return [*rows, _time_vg_loading(Path(name))]


def _time_evaluation(directory: Path, image_count: int) -> Row:
    gt_path, pred_path = _write_graphs(directory, image_count)
    result = run_command('evaluate', gt_path, pred_path, '--json')
    actual = json.loads(result.output)
    workload = f'`mmrahp evaluate`, {image_count:,} images x 100 triplets'
    row = Row(workload, result.seconds, check=result.peak)
    if image_count <= 26_000:
        start = time.perf_counter()
        expected = _compute_reference_recalls(gt_path, pred_path)
        row.baseline_seconds = time.perf_counter() - start
        row.baseline = 'a NumPy loop over ground-truth relations; R, ngR and mR, no validation'
        error = max(abs(actual[key] - value) for key, value in expected.items())
        row.check += f'; R@50 {actual["R@50"]:.2f}, within {error:.0e} of the baseline'
    return row


def _write_graphs(directory: Path, image_count: int) -> tuple[Path, Path]:
    """Write the ground truth and the predictions, cycling through up to 1,000 random graphs.

    A ground-truth graph has 12 objects and 7 relations; a predicted one has 30 and 100.
    """
    rng = np.random.default_rng(0)
    gt_lines, pred_lines = [], []
    for _ in range(min(image_count, 1000)):
        boxes, labels = _sample_boxes(rng, 30), rng.integers(150, size=30)
        relations = rng.integers([30, 30, 50], size=(100, 3))
        relations[:7, :2] %= 12
        pred_boxes = boxes + rng.uniform(0, 30, (30, 1))
        gt_lines.append(_serialize_graph(boxes[:12], labels[:12], relations[:7]))
        pred_lines.append(_serialize_graph(pred_boxes, labels, relations, rng.random(100)))
    paths = directory / 'ground_truth.jsonl', directory / 'predictions.jsonl'
    for path, lines in zip(paths, (gt_lines, pred_lines)):
        with path.open('w') as file:
            for index in range(image_count):
                file.write(f'{{"image": "{index}.jpg", {lines[index % len(lines)][1:]}\n')
    return paths


def _sample_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corners = rng.uniform(0, 300, (count, 2))
    return np.hstack([corners, corners + rng.uniform(30, 250, (count, 2))])


def _serialize_graph(
    boxes: np.ndarray, labels: np.ndarray, relations: np.ndarray, scores: np.ndarray | None = None
) -> str:
    objects = [
        {'label': VOCABULARY.objects[label], 'box': box}
        for label, box in zip(labels, boxes.round(1).tolist())
    ]
    triplets = [
        {'subject': s, 'predicate': VOCABULARY.predicates[p], 'object': o}
        for s, o, p in relations.tolist()
    ]
    for triplet, score in zip(triplets, () if scores is None else scores.round(6).tolist()):
        triplet['score'] = score
    return json.dumps({'width': 800, 'height': 600, 'objects': objects, 'relations': triplets})


def _compute_reference_recalls(gt_path: Path, pred_path: Path) -> dict[str, float]:
    """Match each ground-truth relation by IoU to the predicted triplets with equal labels."""
    recalls, by_predicate = defaultdict(list), defaultdict(lambda: defaultdict(list))  # type: ignore[var-annotated]
    with gt_path.open() as gt_lines, pred_path.open() as pred_lines:
        for gt, pred in zip(map(json.loads, gt_lines), map(json.loads, pred_lines)):
            ranked = sorted(pred['relations'], key=lambda relation: -relation['score'])
            constrained: dict[tuple[int, int], dict] = {}
            for relation in ranked:
                constrained.setdefault((relation['subject'], relation['object']), relation)
            gt_names, gt_boxes = _stack_triplets(gt['objects'], gt['relations'])
            for metric, relations in (('R', list(constrained.values())), ('ngR', ranked)):
                names, boxes = _stack_triplets(pred['objects'], relations[: max(KS)])
                ranks = np.full(len(gt_names), max(KS))
                for gt_index, is_equal in enumerate((gt_names[:, None] == names).all(axis=2)):
                    indices = np.flatnonzero(is_equal)
                    if len(indices):
                        iou = _compute_iou(gt_boxes[gt_index], boxes[indices])
                        ranks[gt_index] = indices[(iou >= 0.5).all(axis=1)].min(initial=max(KS))
                for k in KS:
                    recalls[f'{metric}@{k}'].append((ranks < k).mean())
                    for name in set(gt_names[:, 1]) if metric == 'R' else ():
                        by_predicate[k][name].append((ranks[gt_names[:, 1] == name] < k).mean())
    for k in KS:
        recalls[f'mR@{k}'] = [np.mean(values) for values in by_predicate[k].values()]
    return {key: 100 * float(np.mean(values)) for key, values in recalls.items()}


def _stack_triplets(objects: list[dict], relations: list[dict]) -> tuple[np.ndarray, np.ndarray]:
    """Return the class names [n, 3] and the subject and object boxes [n, 2, 4]."""
    triplets = [(objects[r['subject']], r['predicate'], objects[r['object']]) for r in relations]
    names = np.array([(s['label'], p, o['label']) for s, p, o in triplets])
    return names, np.array([(s['box'], o['box']) for s, _, o in triplets])


def _compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1
    intersection = sides.clip(min=0).prod(axis=-1)
    area_a, area_b = ((box[..., 2:] - box[..., :2] + 1).prod(axis=-1) for box in (a, b))
    return intersection / (area_a + area_b - intersection)


def _time_vg_loading(directory: Path) -> Row:
    from mmrahp.datasets.dataset import VGDataset

    rng, image_count = np.random.default_rng(0), 108_073
    image_indices = np.arange(image_count)
    file_names = np.array([f'{index}.jpg' for index in range(image_count)])
    table = AnnotationTable(
        VOCABULARY,
        str(directory),
        images=file_names,
        locations=file_names,
        sizes=np.tile([800, 600], (image_count, 1)),
        boxes=_sample_boxes(rng, 11 * image_count),
        labels=rng.integers(150, size=11 * image_count),
        box_image_indices=image_indices.repeat(11),
        relations=rng.integers([11, 11, 50], size=(6 * image_count, 3)),
        relation_image_indices=image_indices.repeat(6),
    )
    # The writer would warn that the image files do not exist.
    logging.getLogger('mmrahp').setLevel(logging.ERROR)
    write_vg150(table, None, directory / 'vg')

    def build_dataset() -> VGDataset:
        return VGDataset(data_root=str(directory / 'vg'), subset='train', novel_objects='object 0,')

    [seconds] = time_in_turn(build_dataset)
    size = sum(getattr(value, 'nbytes', 0) for value in vars(build_dataset().table).values())
    workload = f'open and validate a VG150 file of {image_count:,} images'
    return Row(workload, seconds, check=f'{size / 2**20:.0f} MB of arrays, shared by all workers')
