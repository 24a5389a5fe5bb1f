"""`--import`. tests/test_cli/test_predict_import.py loads a checkpoint with it."""

import argparse
import sys

import pytest

from mmrahp.utils.imports import add_import_argument


@pytest.fixture
def parser(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'path', list(sys.path))
    parser = argparse.ArgumentParser('tool')
    add_import_argument(parser)
    yield parser
    for name in [name for name in sys.modules if name.startswith('user_')]:
        del sys.modules[name]


def test_import_option_dotted_name_and_file_imports_each_once(parser, tmp_path, capsys):
    for path in (tmp_path / 'user_package' / 'heads.py', tmp_path / 'a b' / 'user_file.py'):
        path.parent.mkdir()
        path.write_text('print(__name__)')
    modules = ['user_package.heads', 'a b/user_file.py', 'a b/user_file.py']
    assert parser.parse_args([f'--import={name}' for name in modules]).imports == modules
    assert capsys.readouterr().out == 'user_package.heads\nuser_file\n'
    assert parser.parse_args([]).imports == []


@pytest.mark.parametrize(
    ('module', 'source', 'cause'),
    [
        ('user_missing', None, "ModuleNotFoundError: No module named 'user_missing'"),
        ('user_missing.py', None, 'no such file'),
        ('user_error.py', 'raise RuntimeError("two\\nlines")', 'RuntimeError: two lines'),
        ('user_syntax.py', 'def', 'SyntaxError: invalid syntax (user_syntax.py, line 1)'),
        ('argparse.py', '', "another module is named 'argparse'; rename it"),
    ],
)
def test_import_option_failure_exits_with_one_line(parser, tmp_path, capsys, module, source, cause):
    if source is not None:
        (tmp_path / module).write_text(source)
    with pytest.raises(SystemExit, match='2'):
        parser.parse_args(['--import', module])
    assert capsys.readouterr().err == f'tool: error: --import {module}: {cause}\n'
