"""The README's examples, run as written, and the manual's links."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from matplotlib.cbook import get_sample_data

from mmrahp.cli import main

ROOT = Path(__file__).parent.parent
README = (ROOT / 'README.md').read_text(encoding='utf-8')


@pytest.fixture
def directory(tmp_path, monkeypatch):
    shutil.copy(get_sample_data('grace_hopper.jpg', asfileobj=False), tmp_path / 'photo.jpg')
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_readme_commands_give_expected_triplets(directory, capfd):
    actual = []
    for command in re.findall(r'^mmrahp (.*)$', README, re.MULTILINE):
        assert main(shlex.split(command)) == 0
        graph = json.loads(capfd.readouterr().out)
        labels = [item['label'] for item in graph['objects']]
        actual += [
            (labels[r['subject']], r['predicate'], labels[r['object']]) for r in graph['relations']
        ]
    assert {('person', 'wearing', 'hat'), ('person', 'wearing', 'eyeglasses')} <= set(actual)
    assert (directory / 'out' / 'photo.graph.jpg').is_file()


def test_readme_python_example_runs(directory, capsys):
    [example] = re.findall(r'```python\n(.*?)```', README, re.DOTALL)
    exec(example, {})
    assert re.search(r'person\[\d+] wearing hat', capsys.readouterr().out)
    assert (directory / 'graph.png').is_file()


def test_manual_links_resolve():
    pages = [
        ROOT / 'README.md',
        *(p for name in ('docs', 'configs', 'projects') for p in (ROOT / name).rglob('*.md')),
    ]
    broken = [
        f'{page.name}: {target}'
        for page in pages
        for target in re.findall(r']\(([^)#:]+)[)#]', page.read_text(encoding='utf-8'))
        if not (page.parent / target).exists()
    ]
    assert broken == []
