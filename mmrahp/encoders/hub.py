"""Finding pretrained weights: in a directory, in the cache, or on the Hugging Face Hub.

A model's ``name`` is a directory, a repository, or ``REPOSITORY@REVISION``. A repository without
a revision resolves to its entry in ``PINS``, or else to its default branch.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from mmrahp.encoders.pins import PINS
from mmrahp.utils.errors import InputError
from mmrahp.utils.output_records import compute_checksum

WEIGHTS_FILENAME = 'model.safetensors'
# A URL's user information and query can hold a proxy password or a signed token.
_URL_SECRETS = re.compile(r'(?<=//)[^/\s]*@|\?[^\s\'"]+')

# A huge $HF_HUB_ETAG_TIMEOUT means "no timeout", but past 24 days it overflows the Hub client's
# poll(). The variable overrides any argument, so the library's setting itself is capped, at a day.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


def resolve_model_file(name: str, filename: str) -> Path:
    """The path of one file of a pretrained model, downloaded if there is no local copy.

    A copy under ``$MMRAHP_MODELS/<repository>`` comes first. A cached file costs no request.
    """
    path = find_local_file(name, filename) or find_cached_file(name, filename)
    if path is None:
        repository, revision = parse_model_name(name)
        with _translate_hub_errors(name, f'its {filename} could not be downloaded'):
            path = Path(hf_hub_download(repository, filename, revision=revision))
    _validate_weights(path)
    return path


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """Call ``from_pretrained`` of ``loader``; see ``resolve_model_file`` for ``name``."""
    if config_path := find_local_file(name, 'config.json'):
        return loader.from_pretrained(config_path.parent, **options)
    repository, revision = parse_model_name(name)
    if weights_path := find_cached_file(name, WEIGHTS_FILENAME):
        revision = get_commit_hash(weights_path)
    with _translate_hub_errors(name, 'it could not be loaded'):
        return loader.from_pretrained(repository, revision=revision, **options)


def parse_model_name(name: str) -> tuple[str, str]:
    """Return the repository and the revision that ``name`` resolves to."""
    repository, _, revision = name.partition('@')
    pin = PINS.get(repository)
    return repository, revision or (pin.revision if pin else constants.DEFAULT_REVISION)


def find_local_file(name: str, filename: str) -> Path | None:
    """Return the file under ``$MMRAHP_MODELS`` or in the directory ``name``, if it exists."""
    root = Path(os.environ.get('MMRAHP_MODELS', '')).expanduser()
    directories = root / name, Path(name), root / parse_model_name(name)[0]
    return next((path / filename for path in directories if (path / filename).is_file()), None)


def find_cached_file(name: str, filename: str) -> Path | None:
    """Return the file in the Hub's cache, if it exists. This sends no request.

    A snapshot of the default branch also serves a pin, if its weights are the pinned ones.
    """
    repository, revision = parse_model_name(name)
    if path := _find_in_snapshot(repository, revision, filename):
        return path
    pin = PINS.get(repository)
    if pin and pin.revision == revision:
        path = _find_in_snapshot(repository, constants.DEFAULT_REVISION, filename)
        if path and _get_sha256(path.resolve()) == pin.weights_sha256:
            return path
    return None


def get_commit_hash(cached_path: Path) -> str:
    """Return the commit of a top-level file in the Hub's cache: ``snapshots/<commit>/<file>``."""
    return cached_path.parent.name


def _find_in_snapshot(repository: str, revision: str, filename: str) -> Path | None:
    path = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(path) if isinstance(path, str) else None


@cache
def _get_sha256(path: Path) -> str:
    if path.parent.name == 'blobs':  # The Hub's cache names a large file by its SHA-256.
        return path.name
    return compute_checksum(path)


@contextmanager
def _translate_hub_errors(name: str, failure: str) -> Iterator[None]:
    # The Hub client, its HTTP library, its Xet backend and proxy settings share no base exception.
    try:
        yield
    except Exception as error:
        repository, revision = parse_model_name(name)
        raise InputError(
            f'the model {repository} (revision {revision}) is needed, and {failure} '
            f'({_describe_cause(error)}). Check the connection and $HTTPS_PROXY and retry, or copy '
            f'huggingface.co/{repository} to DIRECTORY/{repository} and set '
            'MMRAHP_MODELS=DIRECTORY; docs/pretrained-models.md lists the files'
        ) from error


def _describe_cause(error: BaseException) -> str:
    """Return the innermost cause of ``error`` in one line, without credentials."""
    while error.__cause__ and str(error.__cause__):
        error = error.__cause__
    message = _URL_SECRETS.sub('', str(error).strip().partition('\n')[0])
    return f'{type(error).__name__}: {message:.200}'


def _validate_weights(path: Path) -> None:
    """An interrupted copy of a model directory, or of the Hub's cache, leaves a truncated file."""
    try:
        if path.suffix == '.safetensors':
            safe_open(path, 'numpy')
    except SafetensorError as error:
        raise InputError(
            f'{path.resolve()}: invalid or truncated safetensors file; delete or replace it'
        ) from error
