import errno
import os
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmrahp.utils import files, output_records
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.files import atomic_write
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES, OutputGuard

OUTPUT = Path('out.jsonl')


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', str(tmp_path / 'cache'))
    (tmp_path / 'work').mkdir()
    monkeypatch.chdir(tmp_path / 'work')


def write_output(path, text, **options):
    with OutputGuard(**options).open(path) as file:
        file.write(text)


def run_python(code, **options):
    prelude = 'import os; from mmrahp.utils.files import atomic_write\n'
    return subprocess.run([sys.executable, '-c', prelude + code], **options)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(['command', 'overwrite', 'edit', 'clear_cache']), max_size=8))
def test_guard_any_history_replaces_only_recorded_content(tmp_path, actions):
    OUTPUT.unlink(missing_ok=True)
    expected, is_protected = None, False
    for index, action in enumerate(actions):
        if action == 'clear_cache':
            shutil.rmtree(tmp_path / 'cache', ignore_errors=True)
            is_protected = expected is not None
        elif action == 'edit':
            expected, is_protected = f'user {index}', True
            OUTPUT.write_text(expected)
        elif action == 'command' and is_protected:
            with pytest.raises(InputError, match=r'^out\.jsonl: .* add --overwrite'):
                write_output(OUTPUT, 'lost')
        else:
            expected, is_protected = f'ours {index}', False
            write_output(OUTPUT, expected, overwrite=action == 'overwrite')
        assert [path.read_text() for path in Path().iterdir()] == [expected] * bool(expected)


def test_guard_edit_with_same_size_and_mtime_is_rejected():
    write_output(OUTPUT, 'cat')
    status = OUTPUT.stat()
    OUTPUT.write_text('dog')
    os.utime(OUTPUT, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match='was modified'):
        OutputGuard().check(OUTPUT)


def test_guard_copy_of_output_is_rejected():
    write_output(OUTPUT, 'cat')
    with pytest.raises(InputError, match='no record'):
        OutputGuard().check(shutil.copy2(OUTPUT, 'labels.jsonl'))


def test_guard_edit_during_write_is_kept():
    write_output(OUTPUT, 'cat')
    with pytest.raises(InputError, match='was modified'), OutputGuard().open(OUTPUT):
        OUTPUT.write_text('corrected')
    assert OUTPUT.read_text() == 'corrected'


@pytest.mark.parametrize('link', [os.link, os.symlink])
def test_guard_linked_input_is_rejected_despite_overwrite(link):
    write_output('input.jsonl', 'labels')
    link('input.jsonl', OUTPUT)
    with pytest.raises(InputError, match='is the input'):
        write_output(OUTPUT, 'lost', overwrite=True, inputs=[None, 'a, b' * 999, 'input.jsonl'])
    assert OUTPUT.read_text() == 'labels'


def test_guard_suffix_of_other_format_is_rejected():
    for name in ('a.csv', 'a.JPG', 'a.json', 'a.jsonl.gz', 'a.parquet', 'a.h5', 'a.safetensors'):
        with pytest.raises(InputError, match='must end in .jsonl or .ndjson'):
            OutputGuard(overwrite=True).check(name, JSON_LINES_SUFFIXES)
    for name in ('a', 'a.JSONL', 'a.jsonl.tmp', 'run.1', 'tmp.Xa3k9QpL2z', '-', '/dev/null'):
        OutputGuard().check(name, JSON_LINES_SUFFIXES)


def test_guard_unusable_path_is_rejected_before_writing():
    Path('file').touch()
    Path('loop').symlink_to('loop')
    for path, cause in [('.', 'is a directory'), ('file/a/b', 'not a dir'), ('loop', 'symbolic')]:
        with pytest.raises(InputError, match=cause):
            OutputGuard(overwrite=True).check(path)


def test_records_corrupt_database_rejects_then_recovers(tmp_path):
    write_output(OUTPUT, 'first')
    (tmp_path / 'cache/outputs.sqlite').write_bytes(b'corrupt' * 999)
    with pytest.raises(InputError, match='no record'):
        write_output(OUTPUT, 'second')
    write_output(OUTPUT, 'third', overwrite=True)
    write_output(OUTPUT, 'fourth')
    assert OUTPUT.read_text() == 'fourth'


def test_records_unwritable_cache_still_writes_output(monkeypatch):
    monkeypatch.setenv('MMRAHP_CACHE', '/dev/null/cache')
    write_output(OUTPUT, 'first')
    with pytest.raises(InputError, match='no record'):
        write_output(OUTPUT, 'second')
    assert OUTPUT.read_text() == 'first'


def test_records_over_limit_drop_oldest(monkeypatch):
    monkeypatch.setattr(output_records, 'MAX_RECORDS', 2)
    for name in 'abc':
        write_output(name, name)
    assert [bool(output_records.read_record(name)) for name in 'abc'] == [False, True, True]


@pytest.mark.parametrize('has_unnamed_files', [True, False])
def test_atomic_write_symlink_and_mode_are_kept(has_unnamed_files, monkeypatch):
    if not has_unnamed_files:
        monkeypatch.setattr(files, '_open_unnamed_file', lambda directory: None)
    OUTPUT.symlink_to('store/target')
    write_output(OUTPUT, 'first')
    OUTPUT.chmod(0o640)
    write_output(OUTPUT, 'second')
    with pytest.raises(ZeroDivisionError), atomic_write(OUTPUT) as file:
        file.write(str(1 / 0))
    assert OUTPUT.is_symlink() and os.listdir('store') == ['target']
    assert (OUTPUT.read_text(), stat.S_IMODE(OUTPUT.stat().st_mode)) == ('second', 0o640)


def test_atomic_write_fifo_is_written_through():
    os.mkfifo(OUTPUT)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(OUTPUT.read_text)
        write_output(OUTPUT, 'line')
    assert received.result() == 'line' and OUTPUT.is_fifo()


def test_atomic_write_hyphen_is_standard_output(capsys):
    write_output(Path('-'), 'café')
    assert capsys.readouterr().out == 'café' and not os.listdir()


def test_atomic_write_redirected_descriptor_is_appended():
    OUTPUT.write_text('first ')
    with OUTPUT.open('a') as file:
        write_output(f'/dev/fd/{file.fileno()}', 'second')
    assert OUTPUT.read_text() == 'first second'


@pytest.mark.skipif(sys.platform != 'linux', reason='needs O_TMPFILE')
def test_atomic_write_killed_leaves_no_file():
    result = run_python('with atomic_write("a") as file: file.write("x"); os.kill(os.getpid(), 9)')
    assert result.returncode == -9 and not os.listdir()


def test_atomic_write_file_size_limit_names_file_and_keeps_content():
    OUTPUT.write_text('first')
    result = run_python(
        'with atomic_write("out.jsonl") as file: file.write("x" * 99999)',
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert result.stderr.endswith(f"{os.strerror(errno.EFBIG)}: 'out.jsonl'\n")
    assert os.listdir() == ['out.jsonl'] and OUTPUT.read_text() == 'first'


@pytest.mark.skipif(not os.path.exists('/dev/full'), reason='needs /dev/full')
def test_exit_on_input_error_full_device_names_file(capsys):
    OUTPUT.symlink_to('/dev/full')
    with pytest.raises(SystemExit), exit_on_input_error('mmrahp'):
        write_output(OUTPUT, 'line')
    assert capsys.readouterr().err == 'mmrahp: error: out.jsonl: No space left on device\n'
