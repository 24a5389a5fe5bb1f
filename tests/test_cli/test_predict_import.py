"""`--import`, with a checkpoint that names a user's component."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from mmrahp.apis.model_names import LIGHT_MODEL
from mmrahp.cli import main
from mmrahp.engine.checkpoint import read_checkpoint, write_checkpoint

MODULE_SOURCE = """
import os
from pathlib import Path

from mmrahp.registry import MODELS


@MODELS.register_module()
class UserGenerator(MODELS.get({base_type!r})):
    def predict(self, *args, **kwargs):
        Path('predicted_on_rank_' + os.environ['RANK']).touch()
        return super().predict(*args, **kwargs)
"""


@pytest.fixture(autouse=True)
def user_project(tmp_path, monkeypatch):
    """Change to a directory with `components/user_models.py`, and `user.pth` that needs it."""
    monkeypatch.chdir(tmp_path)
    checkpoint = read_checkpoint(LIGHT_MODEL)
    model_cfg = checkpoint['config']['model']
    Path('components').mkdir()
    Path('components/user_models.py').write_text(MODULE_SOURCE.format(base_type=model_cfg['type']))
    model_cfg['type'] = 'UserGenerator'
    checkpoint['config']['custom_imports'] = dict(imports=['components.user_models'])
    write_checkpoint('user.pth', checkpoint)


def test_predict_import_option_loads_component_on_every_rank(sample_images):
    torchrun = ['-m', 'torch.distributed.run', '--standalone', '--local-addr', '127.0.0.1']
    images = [sample_images / 'officer.jpg', sample_images / 'cameraman.jpg']
    command = ['--nproc-per-node=2', '-m', 'mmrahp', 'predict', *images, '--out', 'out.jsonl']
    options = ['--model', 'user.pth', '--import', 'components/user_models.py', '--top', '1']
    vocabulary = ['--objects', 'person,jacket', '--predicates', 'wear']
    subprocess.run([sys.executable, *torchrun, *command, *options, *vocabulary], check=True)
    graphs = map(json.loads, Path('out.jsonl').read_text().splitlines())
    assert [graph['relations'][0]['predicate'] for graph in graphs] == ['wear', 'wear']
    assert sorted(path.name[-1] for path in Path().glob('predicted_on_rank_*')) == ['0', '1']


@pytest.mark.parametrize('command', ['predict', 'serve', 'export'])
def test_command_imports_only_what_the_option_names(command, sample_images, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    arguments = dict(predict=[str(sample_images / 'cat.jpg')], serve=['--port', '0'], export=[])
    for options, cause in (([], 'UserGenerator'), (['--import', 'a.py'], 'a.py: no such file')):
        with pytest.raises(SystemExit, match='2'):
            main([command, *arguments[command], '--model', 'user.pth', *options])
        [message] = capsys.readouterr().err.splitlines()
        assert cause in message and 'components.user_models' not in sys.modules
