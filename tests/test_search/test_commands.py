import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmrahp import ImageIndex, SceneGraph, SceneObject
from mmrahp.cli import main
from mmrahp.structures.graph import Relation
from mmrahp.structures.jsonl import read_graphs
from mmrahp.visualization.contact_sheet import draw_contact_sheet, draw_hit

QUERY = 'person, wearing, hat'


def test_search_index_writes_hits_and_contact_sheet(library, capfd):
    assert main(['search', QUERY, 'index', '--top', '2', '--draw', 'sheet.png']) == 0
    first, second = map(json.loads, capfd.readouterr().out.splitlines())
    assert first['image'] == f'{library}/images/officer.jpg'
    assert first['score'] == first['relations'][0]['score'] > second['score']
    assert Image.open('sheet.png').format == 'PNG'


def test_search_directory_skips_unreadable_image_and_own_sheet(library, capfd):
    Path('few').mkdir()
    shutil.copy('images/officer.jpg', 'few')
    Path('few/bad.jpg').write_text('text')
    for _ in range(2):
        assert main(['search', QUERY, 'few', '--out', 'hits.jsonl', '--draw', 'few/sheet.jpg']) == 1
        assert 'skipped few/bad.jpg' in capfd.readouterr().err
        [hit] = read_graphs('hits.jsonl')
        assert hit.triplets()[0] == ('person', 'wearing', 'hat')


@pytest.mark.parametrize(
    ('arguments', 'cause'),
    [
        (['search', 'person riding', 'index'], 'SUBJECT, PREDICATE, OBJECT'),
        (['search', QUERY, 'missing'], 'missing: no such file'),
        (['search', QUERY, 'index/index.sqlite'], 'name its directory'),
        (['search', QUERY, 'images', '--draw', 'images/cat.jpg', '--overwrite'], 'is the input'),
        (['search', QUERY, 'index', '--draw', 'images/cat.jpg', '--overwrite'], 'is the input'),
        (['search', QUERY, 'index', '--draw', 'sheet.pdf'], 'must end in'),
        (['index', 'images', '--out', 'images/cat.jpg'], 'names a file'),
        (['index', 'index', '--out', 'new'], 'holds no images'),
    ],
)
def test_invalid_arguments_give_one_line(library, indexed_samples, capfd, arguments, cause):
    with pytest.raises(SystemExit, match='2'):
        main(arguments)
    output, error = capfd.readouterr()
    assert cause in error and error.count('\n') == 1 and not output
    assert Path('images/cat.jpg').read_bytes() == (indexed_samples / 'images/cat.jpg').read_bytes()


def test_index_on_two_ranks_equals_single_process(library, model):
    names = ['cat', 'officer', 'coffee']
    torchrun = ['-m', 'torch.distributed.run', '--standalone', '--local-addr', '127.0.0.1']
    command = ['-m', 'mmrahp', 'index', *(f'images/{name}.jpg' for name in names), '--out', 'new']
    result = subprocess.run(
        [sys.executable, *torchrun, '--nproc-per-node=2', *command], capture_output=True, text=True
    )
    assert result.returncode == 0 and result.stderr.count('new holds 3 images (3 extracted') == 1
    actual, expected = (
        {hit.image: hit.extra['score'] for hit in ImageIndex(name, model).search('*, *, *')}
        for name in ('new', 'index')
    )
    assert len(actual) == 3
    assert actual == pytest.approx({path: expected[path] for path in actual}, abs=0.05)


def test_contact_sheet_shows_hits_in_order_with_placeholder(tmp_path):
    objects = [SceneObject('a', (5, 5, 30, 30)), SceneObject('b' * 200, (5, 5, 20, 20))]
    hits = []
    for color in ('lime', 'yellow', 'missing'):
        path = tmp_path / f'{color}.png'
        if color != 'missing':
            Image.new('RGB', (120, 100), color).save(path)
        hits.append(
            SceneGraph(str(path), 120, 100, objects, [Relation(0, 'on', 1)], {'score': 0.5})
        )
    pixels = np.array(draw_contact_sheet(hits, 'title'))
    placeholder_color = draw_hit(hits[2], (360, 300)).getpixel((0, 0))
    colors = [tuple(pixels[330, x]) for x in (340, 712, 1084)]
    assert colors == [(0, 255, 0), (255, 255, 0), placeholder_color]
    assert draw_contact_sheet(hits * 40).size == draw_contact_sheet(hits * 50).size
    assert draw_contact_sheet([]).width


def test_documented_python_example_runs(library, capsys):
    page = (Path(__file__).parents[2] / 'docs' / 'search.md').read_text(encoding='utf-8')
    [example] = re.findall(r'```python\n(.*?)```', page, re.DOTALL)
    Path('index').rename('images.index')
    exec(example, variables := {})
    assert "('person', 'wearing', 'hat')" in capsys.readouterr().out
    assert len(variables['hits']) == 3
