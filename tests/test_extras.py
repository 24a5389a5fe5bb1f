"""Each extra's main command, in an environment that has only the requirements of that extra."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import httpx2
import matplotlib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from PIL import Image

from tests.test_hosts.tiny import load_tiny_host_config, write_image_dataset
from tests.test_prompts.chat_mock import ChatMock
from tools.benchmarks.video_clips import write_clip

ROOT = Path(__file__).parents[1]
IMAGE = Path(matplotlib.get_data_path(), 'sample_data', 'grace_hopper.jpg')


def collect_distributions(requirement, visited):
    """Map each (name, extra) that pip installs for ``requirement`` to its distribution."""
    for extra in {'', *requirement.extras}:
        distribution = metadata.distribution(requirement.name)
        if (distribution.name, extra) not in visited:
            visited[distribution.name, extra] = distribution
            for dependency in map(Requirement, distribution.requires or ()):
                if not dependency.marker or dependency.marker.evaluate({'extra': extra}):
                    collect_distributions(dependency, visited)
    return visited


class Environment:
    """A new virtual environment that links to the installed distributions of one requirement."""

    def __init__(self, directory, requirement):
        venv.create(directory / 'venv', symlinks=True)
        self.directory, self.python = directory, directory / 'venv' / 'bin' / 'python'
        source = Path(sysconfig.get_path('purelib'))
        target = Path(sysconfig.get_path('purelib', 'venv', dict(base=directory / 'venv')))
        for distribution in collect_distributions(Requirement(requirement), {}).values():
            for name in {path.parts[0] for path in distribution.files} - {'..', '__pycache__'}:
                if (source / name).exists() and not (target / name).exists():
                    (target / name).symlink_to(source / name)
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith('OPENAI_')}
        self.variables['PYTHONPATH'] = os.pathsep.join([str(ROOT), str(ROOT / 'projects/hpt')])

    def start(self, *arguments, **options):
        command = [self.python, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=self.directory, env=self.variables, text=True, **options
        )

    def run(self, *arguments, status=0):
        process = self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=900)
        assert process.returncode == status, errors[-3000:]
        return errors if status else output


def test_metadata_requires_python_allows_only_current_version():
    supported = SpecifierSet(metadata.metadata('mmrahp')['Requires-Python'])
    major, minor = sys.version_info[:2]
    assert [f'{major}.{minor + step}.1' in supported for step in (-1, 0, 1)] == [False, True, False]


def test_install_without_extras_predicts_and_names_train_extra(tmp_path):
    environment = Environment(tmp_path, 'mmrahp')
    graph = json.loads(environment.run('-m', 'mmrahp', 'predict', IMAGE, '--draw', 'out'))
    assert 'person' in [item['label'] for item in graph['objects']]
    [message] = environment.run('-m', 'mmrahp', 'predict', 'clip.mp4', status=2).splitlines()
    assert message.endswith('needs av: run `pip install ".[video]"` in the project directory')
    arguments = ROOT / 'tools/train.py', ROOT / 'configs/rahp/owlvit_own.py'
    [message] = environment.run(*arguments, status=2).splitlines()
    assert message.endswith('needs cv2: run `pip install ".[train]"` in the project directory')


def test_install_serve_extra_handles_request(tmp_path):
    arguments = '-m', 'mmrahp', 'serve', '--port', 0
    with Environment(tmp_path, 'mmrahp[serve]').start(*arguments, stderr=subprocess.PIPE) as server:
        try:
            url = next(line for line in server.stderr if line.startswith('Serving on')).split()[2]
            files = dict(photo=IMAGE.read_bytes())
            response = httpx2.post(f'{url}/api/predict', files=files, timeout=600, trust_env=False)
        finally:
            server.terminate()
    assert 'person' in [item['label'] for item in response.json()['objects']]


def test_install_prompts_extra_clusters_and_generates(tmp_path):
    environment = Environment(tmp_path, 'mmrahp[prompts]')
    command = '-m', 'mmrahp', 'prompts'
    objects = 'dog, cat, car, bus'
    environment.run(*command, 'cluster', '--objects', objects, '--count', 2, '--out', 'groups.json')
    with ChatMock(lambda _: '{"region_descriptions": ["paws on a seat"]}') as server:
        inputs = '--super-entities', 'groups.json', '--predicates', 'riding'
        llm_options = '--model', 'mock', '--base-url', server.url
        environment.variables['MMRAHP_CACHE'] = str(tmp_path / 'cache')
        environment.run(*command, 'generate', *inputs, *llm_options, '--out', 'bank.json')
    assert (tmp_path / 'bank.json').read_text().count('paws on a seat') == 4


def test_install_video_extra_tracks_without_opencv(tmp_path):
    environment = Environment(tmp_path, 'mmrahp[video]')
    write_clip(tmp_path / 'clip.mp4', [(0, Image.open(IMAGE))])
    options = '--model', 'fast', '--objects', 'person, hat', '--predicates', 'wear', '--draw', 'out'
    graph = json.loads(environment.run('-m', 'mmrahp', 'predict', 'clip.mp4', *options))
    assert graph['objects'][0]['track_id'] == 1
    assert "No module named 'cv2'" in environment.run('-c', 'import cv2', status=1)


def test_install_onnx_extra_exports_runnable_model(tmp_path):
    environment = Environment(tmp_path, 'mmrahp[onnx]')
    vocabulary = '--objects', 'person, hat', '--predicates', 'wear'
    environment.run('-m', 'mmrahp', 'export', '--out', 'model.onnx', *vocabulary)
    output = environment.run(ROOT / 'examples/run_onnx.py', 'model.onnx', IMAGE)
    assert re.search(r'\tperson \[.*\]\twear\that \[', output)
    (tmp_path / 'model.onnx').unlink()


def test_install_detectors_extra_predicts(tmp_path):
    arguments = '--detector', 'facebook/detr-resnet-50', '--objects', 'person, tie'
    environment = Environment(tmp_path, 'mmrahp[detectors]')
    graph = json.loads(environment.run('-m', 'mmrahp', 'predict', IMAGE, *arguments))
    assert {item['label'] for item in graph['objects']} == {'person', 'tie'}


def test_install_train_extra_trains_and_names_hosts_command(tmp_path):
    environment = Environment(tmp_path, 'mmrahp[train]')
    directory = tmp_path / 'data' / 'own'
    directory.mkdir(parents=True)
    objects = [
        dict(label='woman', box=[20, 20, 500, 590]),
        dict(label='cap', box=[150, 20, 370, 180]),
    ]
    relations = [dict(subject=0, predicate='wear', object=1)]
    graph = json.dumps(dict(image=str(IMAGE), objects=objects, relations=relations))
    files = {'train.jsonl': graph, 'val.jsonl': graph, 'objects.txt': 'woman\ncap'}
    for name, content in {**files, 'predicates.txt': 'wear\nhold'}.items():
        (directory / name).write_text(content)
    environment.variables['MMRAHP_DATA'] = str(directory.parent)
    arguments = ROOT / 'tools/train.py', ROOT / 'configs/rahp/owlvit_own.py', '--cfg-options'
    options = 'train_cfg.max_iters=2', 'train_dataloader.batch_size=1'
    assert 'R@50: ' in environment.run(*arguments, *options)
    detector = 'model.detector.type=FasterRCNNAdapter'
    [message] = environment.run(*arguments, detector, status=2).splitlines()
    assert message.endswith('run `make install` in the project directory')


def test_install_hosts_extra_trains_without_libgl(tmp_path):
    environment = Environment(tmp_path, 'mmrahp[hosts,train]')
    data = write_image_dataset(tmp_path)
    load_tiny_host_config('ovsgtr', data, tmp_path / 'work').dump(tmp_path / 'config.py')
    assert 'Saving checkpoint' in environment.run(ROOT / 'tools/train.py', 'config.py')
    build = environment.run('-c', 'import cv2; print(cv2.getBuildInformation())')
    assert ['GUI:', 'NONE'] in [line.split() for line in build.splitlines()]
