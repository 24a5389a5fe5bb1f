"""The visualizations of a run, each written through the output guard."""

import hashlib
import io
from pathlib import Path

from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.photos import DecodedImage
from mmrahp.utils.errors import InputError
from mmrahp.utils.output_records import OutputRecord, compute_checksum, read_record, write_records
from mmrahp.utils.outputs import OutputGuard
from mmrahp.visualization.rendering import draw_graph, save_visualization


def write_visualization(
    guard: OutputGuard, path: Path, image: DecodedImage | Path, graph: SceneGraph, line: bytes
) -> str | None:
    """Draw ``graph``, and record the ``line`` that it shows. Return an error message, or None."""
    buffer = io.BytesIO()
    try:
        save_visualization(draw_graph(image, graph), buffer)
        checksum = hashlib.sha256(buffer.getbuffer()).hexdigest()
        # A run may have been killed after it wrote this file, but before it recorded it.
        if path.is_file() and compute_checksum(path) == checksum:
            write_records({path: OutputRecord(checksum, _hash_line(line))})
            return None
        with guard.open(path, 'wb', _hash_line(line)) as file:
            file.write(buffer.getbuffer())
    except InputError as error:
        return str(error)
    return None


def is_outdated(path: Path, line: bytes) -> bool:
    """Whether a stored line's visualization is missing, or is mmrahp's drawing of another line."""
    if not path.exists():
        return True
    record = read_record(path)
    if record is None or record.metadata == _hash_line(line):
        return False
    return record.checksum == compute_checksum(path)


def _hash_line(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()
