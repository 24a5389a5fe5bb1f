import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from mmrahp import ImageIndex, InputError, build_index
from mmrahp.apis.search import IndexReport
from mmrahp.apis.search.indexing import LOCK_FILENAME

DATABASE = Path('index/index.sqlite')
QUERY = 'person, wearing, hat'
# Kills itself in a transaction whose changes have reached the file.
KILLED_WRITER = """
import os, sqlite3, signal
connection = sqlite3.connect('index/index.sqlite')
connection.execute('PRAGMA cache_size = 1')
connection.execute('UPDATE features SET data = zeroblob(300000)')
os.kill(os.getpid(), signal.SIGKILL)
"""


def find_best_image(directory, model):
    return ImageIndex(directory, model).search(QUERY, top=1, shortlist=1)[0].image


def test_index_size_is_under_300_kb_for_each_image(indexed_samples):
    with closing(sqlite3.connect(indexed_samples / DATABASE)) as connection:
        statement = (
            'SELECT length(f.data) + length(s.data) FROM features f JOIN summaries s USING (id)'
        )
        assert max(size for (size,) in connection.execute(statement)) < 290_000


def test_rerun_processes_only_changes(library, model):
    assert build_index('images', 'index', model=model) == IndexReport(0, 0, 6, 0, 6)
    shutil.copy('images/officer.jpg', 'images/copy.jpg')
    shutil.copy('images/officer.jpg', 'images/officer.graph.jpg')
    Path('images/coffee.jpg').rename('images/renamed.jpg')
    Path('images/motorcycle.jpg').unlink()
    Image.new('RGB', (3, 2), 'white').save('images/cat.jpg')
    Path('images/cameraman.jpg').write_text('text')
    failure = f'{library}/images/cameraman.jpg: not an image in a known format, or truncated'
    assert build_index('images', 'index', model=model) == IndexReport(1, 2, 2, 3, 5, [failure])
    hits = ImageIndex('index', model).search(QUERY)
    assert [Path(hit.image).name for hit in hits[:2]] == ['copy.jpg', 'officer.jpg']
    sizes = {Path(hit.image).stem: (hit.width, hit.height) for hit in hits[2:]}
    assert sizes == {'astronaut': (512, 512), 'cat': (3, 2), 'renamed': (600, 400)}


def test_moved_library_keeps_its_features(library, indexed_samples, model):
    # The fixture has copied the images together with their index.
    assert find_best_image('index', model) == f'{library}/images/officer.jpg'
    assert build_index('images', 'index', model=model).unchanged_count == 6
    Path('other').mkdir()
    Path('index').rename('other/index')
    assert find_best_image('other/index', model) == f'{library}/images/officer.jpg'
    Path('images').rename('moved')
    assert build_index('moved', 'other/index', model=model) == IndexReport(0, 6, 0, 6, 6)
    assert find_best_image('other/index', model) == f'{library}/moved/officer.jpg'


def test_missing_library_is_removed_only_by_prune(library, model):
    build_index('images', 'index', model=model)
    Path('images/cat.jpg').rename('cat.jpg')
    shutil.rmtree('images')
    with pytest.raises(InputError, match='images: no such file'):
        build_index(['images', 'cat.jpg'], 'index', model=model)
    assert build_index('cat.jpg', 'index', model=model) == IndexReport(0, 1, 0, 1, 6)
    assert build_index('cat.jpg', 'index', model=model, prune=True) == IndexReport(0, 0, 1, 5, 1)


def test_interrupted_run_keeps_finished_images(library, model):
    def interrupt(cause):
        raise KeyboardInterrupt

    Path('bad.jpg').write_text('text')
    with pytest.raises(KeyboardInterrupt):
        inputs = ['images/cat.jpg', 'bad.jpg', 'images/officer.jpg']
        build_index(inputs, 'new', model=model, on_error=interrupt)
    assert build_index(inputs[::2], 'new', model=model) == IndexReport(1, 0, 1, 0, 2)


def test_killed_transaction_is_rolled_back(library, model):
    assert subprocess.run([sys.executable, '-c', KILLED_WRITER]).returncode == -signal.SIGKILL
    assert Path(f'{DATABASE}-journal').exists()
    assert find_best_image('index', model) == f'{library}/images/officer.jpg'


def test_another_model_raises_until_overwritten(library, model):
    other = deepcopy(model)
    next(other.model.relation_head.parameters()).data += 0.01
    index, content = ImageIndex('index', model), DATABASE.read_bytes()
    with pytest.raises(InputError, match='another model.*--model'):
        ImageIndex('index', other)
    with pytest.raises(InputError, match='another model.*--overwrite'):
        build_index('images/cat.jpg', 'index', model=other)
    assert DATABASE.read_bytes() == content
    assert build_index('images/cat.jpg', 'index', model=other, overwrite=True).total_count == 1
    with pytest.raises(InputError, match='another model'):
        index.search(QUERY)


@pytest.mark.parametrize(
    ('statement', 'cause'),
    [
        ('PRAGMA user_version = 2', 'format version 2'),
        ('PRAGMA application_id = 0', 'not an index'),
        ('DELETE FROM metadata', 'metadata has no'),
        ("UPDATE summaries SET data = x'00'", 'corrupt'),
        ('DELETE FROM summaries WHERE id = 1', 'corrupt'),
        ('UPDATE features SET data = substr(data, 1, 5000)', 'corrupt'),
    ],
)
def test_invalid_index_raises(library, model, statement, cause):
    with closing(sqlite3.connect(DATABASE, autocommit=True)) as connection:
        connection.execute(statement)
    with pytest.raises(InputError, match=f'index.sqlite: .*{cause}'):
        find_best_image('index', model)


def test_foreign_file_is_kept_but_empty_file_is_replaced(library, model):
    DATABASE.write_text('notes ' * 100)
    with pytest.raises(InputError, match='not an index.*--overwrite'):
        build_index('images/cat.jpg', 'index', model=model)
    assert DATABASE.read_text() == 'notes ' * 100
    DATABASE.write_text('')
    assert build_index('images/cat.jpg', 'index', model=model).total_count == 1


def test_concurrent_update_raises(library, model):
    with FileLock(f'index/{LOCK_FILENAME}'), pytest.raises(InputError, match='another process'):
        build_index('images', 'index', model=model)


def test_invalid_file_name_is_skipped(library, model):
    shutil.copy('images/cat.jpg', os.fsdecode(b'images/\xff.jpg'))
    [failure] = build_index('images', 'index', model=model).failures
    assert failure.endswith('not valid UTF-8')


def test_unsupported_model_raises_before_writing(library, inferencer):
    with pytest.raises(InputError, match='an index needs'):
        build_index('images', 'new', model=inferencer)
    assert not Path('new').exists()
