import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope='module')
def site_directory(tmp_path_factory):
    """The unpacked wheel. It is built from a copy, to leave no build files in the checkout."""
    source, target = tmp_path_factory.mktemp('source'), tmp_path_factory.mktemp('site')
    for name in ('mmrahp', 'configs', 'requirements', 'projects'):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns('__pycache__'))
    for name in ('setup.py', 'pyproject.toml', 'README.md'):
        shutil.copy(ROOT / name, source)
    build = 'from setuptools import build_meta; build_meta.build_wheel("dist")'
    subprocess.run([sys.executable, '-c', build], cwd=source, check=True)
    [wheel] = source.glob('dist/*.whl')
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(target)
    return target


def run_predict(site_directory, directory, image_path, **env):
    env = os.environ | {'PYTHONPATH': str(site_directory), 'HF_HUB_OFFLINE': '1'} | env
    command = [sys.executable, '-m', 'mmrahp', 'predict', image_path, '--top', '3', '--draw', '.']
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)


def list_files(directory):
    paths = (path for path in directory.rglob('*') if path.is_file() and path.suffix != '.pyc')
    return {path.relative_to(directory).as_posix() for path in paths}


def test_wheel_contains_all_package_files_and_configs(site_directory):
    configs = {f'configs/{name}' for name in list_files(ROOT / 'configs') if name.endswith('.py')}
    assert (list_files(ROOT / 'mmrahp') | configs) - list_files(site_directory / 'mmrahp') == set()


def test_wheel_offline_predicts_and_draws_without_stderr(
    site_directory, tmp_path, sample_images, default_inferencer
):
    image_path = sample_images / 'coffee.jpg'
    expected = default_inferencer(image_path, top=3)  # This also downloads the models
    result = run_predict(site_directory, tmp_path, image_path)
    assert (result.returncode, result.stderr) == (0, '')
    relations = json.loads(result.stdout)['relations']
    assert [r['predicate'] for r in relations] == [r.predicate for r in expected.relations]
    assert os.listdir(tmp_path) == [f'{image_path.stem}.graph.jpg']


def test_wheel_without_models_or_network_prints_one_line_error(site_directory, tmp_path):
    Image.new('RGB', (9, 9)).save(tmp_path / 'a.png')
    empty_caches = dict.fromkeys(
        ['HF_HOME', 'HF_HUB_CACHE', 'MMRAHP_CACHE', 'MMRAHP_MODELS'], 'empty'
    )
    result = run_predict(site_directory, tmp_path, 'a.png', **empty_caches)
    [message] = result.stderr.splitlines()
    assert result.returncode == 2 and 'google/owlvit' in message and 'MMRAHP_MODELS' in message


def test_wheel_documented_user_config_inherits_installed_config(site_directory, tmp_path):
    section = (ROOT / 'docs/analysis-tools.md').read_text().partition('## Inheriting')[2]
    export, config = re.findall(r'```\w+\n(.*?)```', section, re.DOTALL)[:2]
    (tmp_path / 'user.py').write_text(config)
    script = f"""{export}
python -c "from mmengine import Config; Config.fromfile('user.py').dump('merged.json')"
echo $MMRAHP_CONFIGS"""
    path = f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}'
    env = os.environ | {'PYTHONPATH': str(site_directory), 'PATH': path}
    output = subprocess.check_output(['bash', '-ec', script], cwd=tmp_path, env=env, text=True)
    assert output.splitlines()[-1] == str(site_directory / 'mmrahp/configs')
    merged = json.loads((tmp_path / 'merged.json').read_text())
    assert merged['default_scope'] == 'mmrahp'
    assert merged['train_cfg']['type'] == 'IterBasedTrainLoop'
    assert merged['train_cfg']['max_iters'] == 400
