import json
import runpy
import sys
from pathlib import Path

from PIL import Image

from mmrahp.datasets.formats.graphs import read_located_graphs

SCRIPT = Path(__file__).parents[2] / 'tools/dataset_converters/vrd_from_coco.py'


def test_vrd_from_coco_with_resized_copies_scales_boxes_and_excludes_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subject, target = ({'category': label, 'bbox': [10, 50, 20, 200]} for label in (0, 1))
    triplets = [{'subject': subject, 'predicate': 0, 'object': target}]
    names = [f'{flickr_id}_abc_b.jpg' for flickr_id in (11, 12, 13)]
    documents = {
        'annotations_train': dict.fromkeys(names, triplets),
        'train_image_metadata': dict.fromkeys(names, {'width': 200, 'height': 100}),
        'objects': ['person', 'bike'],
        'predicates': ['ride'],
        'image_data': [{'flickr_id': 10 + i, 'coco_id': i} for i in (1, 2, 3)],
        'excluded': {'coco': [2]},
    }
    for name, document in documents.items():
        Path(f'{name}.json').write_text(json.dumps(document))
    for coco_id in (1, 2):
        Image.new('RGB', (50, 50)).save(f'{coco_id:012d}.jpg')

    arguments = ['.', 'image_data.json', '.', '--exclude', 'excluded.json', '--out', 'output']
    monkeypatch.setattr(sys, 'argv', [str(SCRIPT), *arguments])
    runpy.run_path(str(SCRIPT), run_name='__main__')
    ((_, graph),) = read_located_graphs('output/annotations_train.json')
    assert (graph.image, graph.width) == ('output/images/000000000001.jpg', 50)
    assert graph.triplets() == [('person', 'ride', 'bike')]
    assert graph.objects[0].box == (5, 5, 50, 25)
