"""Reading other tools' formats at realistic sizes, on seeded random annotations."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from benchmarks.harness import Row, run_command

IMAGE_COUNT = 108_000
SIZE = {'width': 800, 'height': 600}


def run() -> list[Row]:
    jobs = (
        (_write_visual_genome, 'Visual Genome, 108,000 images, 2.3 million relations'),
        (_write_reltr, 'RelTR, 108,000 images, 1.3 million boxes'),
        (_write_coco_results, 'COCO results, 5,000 images x 100 boxes'),
        (_write_label_studio, 'Label Studio, 10,000 tasks x 10 regions'),
        (_write_custom_prediction, 'custom_prediction.json, 50 images x 6,320 pairs'),
        (_write_yolo, 'YOLO, 20,000 images x 10 boxes'),
    )
    rows = []
    for write_dataset, description in jobs:
        with tempfile.TemporaryDirectory() as directory:
            path = write_dataset(Path(directory), np.random.default_rng(0))
            megabytes = sum(file.stat().st_size for file in Path(directory).rglob('*.*')) / 1e6
            start = sum(os.times()[2:4])
            result = run_command('check', path, '--no-photos', '--sizes', '800x600')
            cpu_seconds = sum(os.times()[2:4]) - start
        workload = f'`mmrahp check --no-photos`: {description}, {megabytes:.0f} MB'
        check = f'{cpu_seconds:.1f} s of CPU, {result.peak}'
        rows.append(Row(workload, result.seconds, check=check))
    return rows


def _write_array(path: Path, values: Iterable[Any]) -> Path:
    with path.open('wb') as file:
        for index, value in enumerate(values):
            file.write((b',' if index else b'[') + orjson.dumps(value))
        file.write(b']')
    return path


def _write_json(path: Path, value: Any) -> Path:
    path.write_bytes(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))
    return path


def _build_coco(image_count: int) -> dict[str, list]:
    return {
        'images': [{'id': i, 'file_name': f'{i}.jpg', **SIZE} for i in range(image_count)],
        'categories': [{'id': i, 'name': f'object {i}'} for i in range(150)],
    }


def _build_coco_boxes(rng: np.random.Generator, image_count: int, per_image: int) -> list[dict]:
    boxes = rng.integers(1, 300, (image_count * per_image, 4)).tolist()
    return [
        {'id': i, 'image_id': i // per_image, 'category_id': i % 150, 'bbox': box}
        for i, box in enumerate(boxes)
    ]


def _write_visual_genome(directory: Path, rng: np.random.Generator) -> Path:
    def build_entry(image_id: int) -> dict:
        boxes, labels = rng.integers(1, 300, (22, 4)).tolist(), rng.zipf(1.3, 22) % 60_000
        items = [
            dict(zip('xywh', box), object_id=i, name=f'object {label}', synsets=['entity.n.01'])
            for i, (box, label) in enumerate(zip(boxes, labels.tolist()))
        ]
        predicates = (rng.zipf(1.3, 21 + (image_id % 3 == 0)) % 36_000).tolist()
        relationships = [
            {
                'predicate': f'Predicate {predicate}',
                'subject': items[i],
                'object': items[i - 1],
                'relationship_id': 100 * image_id + i,
                'synsets': ['along.r.01'],
            }
            for i, predicate in enumerate(predicates)
        ]
        return {'relationships': relationships, 'image_id': image_id}

    image_ids = range(IMAGE_COUNT)
    _write_array(directory / 'image_data.json', ({'image_id': i, **SIZE} for i in image_ids))
    return _write_array(directory / 'relationships.json', map(build_entry, image_ids))


def _write_reltr(directory: Path, rng: np.random.Generator) -> Path:
    relations = {str(i): rng.integers(1, 12, (6, 3)) for i in range(IMAGE_COUNT)}
    predicates = ['__background__', *(f'predicate {i}' for i in range(50))]
    _write_json(directory / 'rel.json', {'train': relations, 'rel_categories': predicates})
    annotations = {'annotations': _build_coco_boxes(rng, IMAGE_COUNT, 12)}
    return _write_json(directory / 'train.json', _build_coco(IMAGE_COUNT) | annotations)


def _write_coco_results(directory: Path, rng: np.random.Generator) -> Path:
    _write_json(directory / 'images.json', _build_coco(5000))
    results = (box | {'score': 0.5} for box in _build_coco_boxes(rng, 5000, 100))
    return _write_array(directory / 'results.json', results)


def _write_label_studio(directory: Path, rng: np.random.Generator) -> Path:
    def build_task(task_id: int) -> dict:
        regions = [
            {
                'id': str(i),
                'type': 'rectanglelabels',
                'from_name': 'label',
                'to_name': 'image',
                'original_width': 800,
                'original_height': 600,
                'value': dict(zip(('x', 'y', 'width', 'height'), box), rectanglelabels=[f'o{i}']),
            }
            for i, box in enumerate(rng.uniform(1, 50, (10, 4)).tolist())
        ]
        relations = [
            {'type': 'relation', 'from_id': str(i), 'to_id': '9', 'labels': ['on']}
            for i in range(9)
        ]
        annotations = [{'result': regions + relations}]
        return {'annotations': annotations, 'data': {'image': f'/data/upload/1/{task_id}.jpg'}}

    return _write_array(directory / 'export.json', map(build_task, range(10_000)))


def _write_custom_prediction(directory: Path, rng: np.random.Generator) -> Path:
    info = {
        'idx_to_files': [f'{i}.jpg' for i in range(50)],
        'ind_to_classes': ['__background__', *(f'object {i}' for i in range(150))],
        'ind_to_predicates': ['__background__', *(f'predicate {i}' for i in range(50))],
    }
    _write_json(directory / 'custom_data_info.json', info)
    scores = rng.dirichlet(np.ones(51), 80 * 79)
    prediction = {
        'bbox': np.sort(rng.uniform(0, 600, (80, 2, 2)), axis=1).reshape(80, 4),
        'bbox_labels': rng.integers(1, 151, 80),
        'bbox_scores': rng.random(80),
        'rel_pairs': np.argwhere(~np.eye(80, dtype=bool)).tolist(),
        'rel_labels': scores[:, 1:].argmax(axis=1) + 1,
        'rel_scores': scores[:, 1:].max(axis=1),
        'rel_all_scores': scores,
    }
    predictions = {str(i): prediction for i in range(50)}
    return _write_json(directory / 'custom_prediction.json', predictions)


def _write_yolo(directory: Path, rng: np.random.Generator) -> Path:
    for name in ('images', 'labels'):
        (directory / name).mkdir()
    for index in range(20_000):
        (directory / f'images/{index}.jpg').touch()
        lines = (f'0 {x:.6f} {y:.6f} 0.2 0.3\n' for x, y in rng.uniform(0.2, 0.8, (10, 2)))
        (directory / f'labels/{index}.txt').write_text(''.join(lines))
    (directory / 'data.yaml').write_text('names: [object]\n')
    return directory
