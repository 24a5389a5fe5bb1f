"""The text triplets of `tools/dataset_converters/relation_corpus.py`, and their grounding."""

import json
import runpy
from pathlib import Path

import pytest

from mmrahp.utils.files import read_json
from mmrahp.utils.resources import configs_dir

SCRIPT = Path(__file__).parents[2] / 'tools' / 'dataset_converters' / 'relation_corpus.py'
EXCLUDED = read_json(configs_dir() / '_base_' / 'names' / 'excluded_images.json')


@pytest.fixture
def reader(tmp_path):
    coco_id, excluded_id = 10**9, EXCLUDED['coco'][0]
    images = [dict(image_id=10**9, coco_id=coco_id), dict(image_id=10**9 + 1, coco_id=excluded_id)]
    graph = dict(entities=['woman', 'horse', 'dog'], relations=[[0, 1, 'ride'], [2, 1, 'near']])
    captions = dict(vg_coco_id_to_capgraphs={coco_id: [graph], excluded_id: [graph]})
    factual = ''.join(f'{i["image_id"]},"( horse , behind , woman )"\n' for i in images)
    # A large and a small person, a horse, and two dogs of one size.
    boxes = ['0 .5 .25 .5 .5', '0 .1 .1 .1 .1', '17 .5 .75 1 .5', *['16 .9 .9 .1 .1'] * 2]
    for name, text in {
        'vg/image_data.json': json.dumps(images),
        'text_triplets/vg_capgraphs_anno.json': json.dumps(captions),
        'text_triplets/informative_sg.json': json.dumps({10**9 + 1: ['cat on top of mat']}),
        'text_triplets/factual_sg.csv': f'image_id,scene_graph\n{factual}',
        f'coco/labels/train2017/{coco_id:012d}.txt': '\n'.join(boxes),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return runpy.run_path(str(SCRIPT))['CorpusReader'](tmp_path)


def test_read_text_triplets_omits_excluded_image_in_every_source(reader):
    assert list(reader.read_text_triplets()) == [
        ('captions', 10**9, 'woman', 'ride', 'horse'),
        ('captions', 10**9, 'dog', 'near', 'horse'),
        ('factual', 10**9, 'horse', 'behind', 'woman'),
    ]


def test_ground_triplets_takes_dominant_box_and_skips_ambiguous_noun(reader):
    [graph] = reader.ground_triplets(list(reader.read_text_triplets()), dict(person=['woman']))
    assert graph.triplets() == [('woman', 'ride', 'horse'), ('horse', 'behind', 'woman')]
    assert [item.box for item in graph.objects] == [(64, 0, 192, 128), (0, 128, 256, 256)]
