"""Detect a truncated video file from its container's size fields.

FFmpeg treats most cuts as a normal end of file, and derives the duration from what is left.
"""

import os
import struct
from collections.abc import Iterator
from typing import IO

_MP4_FIRST_BOXES = (b'ftyp', b'free', b'mdat', b'moov', b'wide')
# Cameras append trailers that are not boxes, so only these types prove a cut.
_MP4_MEDIA_BOXES = (b'mdat', b'moof', b'moov')
_EBML_HEADER_ID, _EBML_SEGMENT_ID = b'\x1a\x45\xdf\xa3', b'\x18\x53\x80\x67'
_RIFF_UNKNOWN_SIZE = 0xFFFFFFFF


def is_truncated(path: str) -> bool:
    """Whether an MP4, MOV, Matroska, WebM or AVI file is shorter than its size fields declare."""
    with open(path, 'rb') as file:
        head, size = file.read(8), os.path.getsize(path)
        if head[4:] in _MP4_FIRST_BOXES:
            return any(
                end > size for name, end in _read_mp4_boxes(file) if name in _MP4_MEDIA_BOXES
            )
        if head.startswith(_EBML_HEADER_ID):
            return _read_matroska_end(file) > size
        return _read_riff_end(file) > size


def is_mp4_without_index(path: str) -> bool:
    """Whether an MP4 or MOV file has media data, but no complete ``moov`` box."""
    with open(path, 'rb') as file:
        ends, size = dict(_read_mp4_boxes(file)), os.path.getsize(path)
    return b'mdat' in ends and not 0 < ends.get(b'moov', 0) <= size


def _read_mp4_boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each top-level box's type and declared end offset."""
    offset, file_size = 0, file.seek(0, os.SEEK_END)
    while offset + 8 <= file_size:
        file.seek(offset)
        size, name = struct.unpack('>I4s', file.read(8))
        if size == 1:
            size = int.from_bytes(file.read(8))
        # A size of 0 extends to the end of the file.
        offset = offset + size if size >= 8 else file_size
        yield name, offset


def _read_matroska_end(file: IO[bytes]) -> int:
    """The segment's declared end offset; 0 if it is unknown, as in a streamed file."""
    file.seek(len(_EBML_HEADER_ID))
    header_size = _read_ebml_size(file)
    file.seek(min(file.tell() + header_size, os.fstat(file.fileno()).st_size))
    size = file.read(4) == _EBML_SEGMENT_ID and _read_ebml_size(file)
    return file.tell() + size if size else 0


def _read_ebml_size(file: IO[bytes]) -> int:
    """Read a variable-length integer; 0 for the unknown size, whose bits are all set."""
    first_byte = file.read(1)
    length = 9 - int.from_bytes(first_byte).bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(first_byte + file.read(length - 1)) & mask
    return 0 if size == mask else size


def _read_riff_end(file: IO[bytes]) -> int:
    """The declared end offset of the last RIFF chunk. An AVI file above 1 GB has several."""
    end = file.seek(0)
    while file.read(4) == b'RIFF':
        if (size := int.from_bytes(file.read(4), 'little')) == _RIFF_UNKNOWN_SIZE:
            break
        end = file.tell() + size
        file.seek(end + size % 2)
    return end
