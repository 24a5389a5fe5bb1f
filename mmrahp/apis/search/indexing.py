"""Building and updating an index."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from mmrahp.apis.batch.progress import show_progress
from mmrahp.apis.batch.ranks import Ranks
from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.model_names import resolve_model_name
from mmrahp.apis.search.extraction import (
    BUFFER_SIZE,
    ErrorHandler,
    extract_images,
    list_image_files,
    list_inputs,
    validate_file_name,
)
from mmrahp.apis.search.identity import check_model, compute_model_checksum
from mmrahp.apis.search.scoring import ModelLike, load_inferencer
from mmrahp.apis.search.storage import (
    FILENAME,
    ContentRecord,
    FileRecord,
    IncompatibleIndexError,
    IndexStore,
    create_store,
    open_store,
)
from mmrahp.apis.search.summaries import Summarizer
from mmrahp.utils.errors import InputError
from mmrahp.utils.output_records import compute_checksum
from mmrahp.utils.outputs import OutputGuard

LOCK_FILENAME = '.index.lock'

# A file, with its content unless the index already has that; or why it cannot be indexed.
type _Result = tuple[FileRecord, ContentRecord | None] | InputError


@dataclass
class IndexReport:
    """What one call of :func:`build_index` did. Under torchrun, every rank returns it.

    Attributes:
        extracted_count: Files on which the model ran.
        reused_count: New or touched files whose content was already indexed, as after a move.
        unchanged_count: Files with the indexed size and modification time.
        removed_count: Entries that were removed.
        total_count: The files in the index afterward.
        failures: One line for each file that was skipped.
    """

    extracted_count: int = 0
    reused_count: int = 0
    unchanged_count: int = 0
    removed_count: int = 0
    total_count: int = 0
    failures: list[str] = field(default_factory=list)


def build_index(
    inputs: str | os.PathLike | Iterable[str | os.PathLike],
    directory: str | os.PathLike,
    *,
    model: ModelLike = None,
    device: str | None = None,
    overwrite: bool = False,
    prune: bool = False,
    on_error: ErrorHandler | None = None,
) -> IndexReport:
    """Add the new and changed images to an index. Under torchrun, every process calls this.

    The entry of a missing file is removed if it was under one of ``inputs``, or if its content is
    now at another path. Any other stays, since its drive may only be unmounted.

    Args:
        inputs: Image files and directories.
        directory: The index, which is created if necessary.
        model: A builtin model's name, a checkpoint or an inferencer; the default model if None.
        overwrite: Replace an index of another model or format, instead of raising.
        prune: Remove the entry of every missing file.
        on_error: Receives each line of the report's ``failures`` as it occurs.
    """
    inputs, directory, ranks = list_inputs(inputs), Path(directory), Ranks()
    if not all(isinstance(path, str | os.PathLike) for path in inputs):
        raise InputError('inputs: an index holds files, so each input must be a path')
    validate_file_name(directory)
    OutputGuard().check_directory(directory)
    paths = list(map(os.path.abspath, list_image_files(inputs)))
    report, pending, checksums = IndexReport(), [], set()
    with ranks.open_process_group(), ExitStack() as stack:
        with ranks.synchronize_errors():
            inferencer = load_inferencer(model, device)
            summarizer = Summarizer(inferencer.model)
            if ranks.rank == 0:
                checksum = compute_model_checksum(inferencer.model)
                metadata = dict(model=_get_model_name(model), model_checksum=checksum)
                store = _open_for_writing(stack, directory, metadata, overwrite)
                pending, checksums = _list_pending_paths(store, paths), store.list_checksums()
                report.unchanged_count = len(paths) - len(pending)
        report, pending, checksums = ranks.broadcast((report, pending, checksums))
        results = _process_files(inferencer, summarizer, ranks.shard(pending), checksums)
        done = [True] * report.unchanged_count + [False] * len(pending)
        for result in show_progress(ranks.gather(results, len(pending)), done, ranks.rank == 0):
            if isinstance(result, InputError):
                report.failures.append(str(result))
                if on_error:
                    on_error(str(result))
                continue
            store.write_file(*result)
            report.extracted_count += result[1] is not None
            report.reused_count += result[1] is None
        with ranks.synchronize_errors():
            if ranks.rank == 0:
                stale_paths = _list_stale_paths(store, inputs, set(pending), prune)
                store.remove_files(stale_paths)
                report.removed_count, report.total_count = len(stale_paths), store.count_files()
        return ranks.broadcast(report)


def _get_model_name(model: ModelLike) -> str:
    if isinstance(model, SceneGraphInferencer):
        return 'a SceneGraphInferencer'
    return resolve_model_name(model)


def _open_for_writing(
    stack: ExitStack, directory: Path, metadata: dict[str, str], overwrite: bool
) -> IndexStore:
    """Lock the index, and create it unless a compatible one exists."""
    path = directory / FILENAME
    OutputGuard().check_writable(path)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(directory / LOCK_FILENAME, blocking=False))
    except Timeout as error:
        raise InputError(f'{directory}: another process is updating this index') from error
    try:
        if path.exists():
            with open_store(directory) as store:
                check_model(store, metadata['model_checksum'])
    except IncompatibleIndexError as error:
        # A run that was killed while it created the file leaves it empty.
        if not overwrite and path.stat().st_size:
            raise InputError(f'{error}; choose another --out, or add --overwrite') from error
        path.unlink()
    if not path.exists():
        create_store(directory, metadata)
    store = stack.enter_context(open_store(directory))
    store.update_paths()
    return store


def _list_pending_paths(store: IndexStore, paths: list[str]) -> list[str]:
    indexed = {file.path: file for file in store.list_files()}
    return [path for path in paths if path not in indexed or not _is_unchanged(indexed[path])]


def _is_unchanged(file: FileRecord) -> bool:
    try:
        status = os.stat(file.path)
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.size, file.mtime_ns)


def _process_files(
    inferencer: SceneGraphInferencer,
    summarizer: Summarizer,
    paths: Iterable[str],
    stored_checksums: set[str],
) -> Iterator[_Result]:
    def is_new(file: FileRecord | InputError) -> bool:
        return isinstance(file, FileRecord) and file.checksum not in stored_checksums

    with ThreadPoolExecutor(2) as pool:
        files, lookahead = itertools.tee(pool.map(_hash_file, paths, buffersize=BUFFER_SIZE))
        new_paths = (f.path for f in lookahead if isinstance(f, FileRecord) and is_new(f))
        scenes = extract_images(inferencer, new_paths)
        for file in files:
            if isinstance(file, InputError):
                yield file
            elif not is_new(file):
                yield file, None
            elif isinstance(scene := next(scenes), InputError):
                yield scene
            else:
                yield file, summarizer.encode_image(scene)


def _hash_file(path: str) -> FileRecord | InputError:
    try:
        validate_file_name(path)
        status = os.stat(path)  # First, so that the next run detects a concurrent modification.
        return FileRecord(path, status.st_size, status.st_mtime_ns, compute_checksum(path))
    except InputError as error:
        return error
    except OSError as error:
        return InputError(f'{path}: {error.strerror}')


def _list_stale_paths(
    store: IndexStore, inputs: list[str | os.PathLike], pending: set[str], prune: bool
) -> list[str]:
    """The entries of deleted and moved files, and of files that changed and are now unreadable."""
    files, roots = store.list_files(), {Path(os.path.abspath(path)) for path in inputs}
    missing = {file.path for file in files if not os.path.exists(file.path)}
    present_checksums = {file.checksum for file in files if file.path not in missing}

    def is_stale(file: FileRecord) -> bool:
        if file.path not in missing:
            return file.path in pending and not _is_unchanged(file)
        is_under_input = not roots.isdisjoint(Path(file.path).parents)
        return prune or is_under_input or file.checksum in present_checksums

    return [file.path for file in files if is_stale(file)]
