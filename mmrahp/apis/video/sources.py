"""Recognize video files, camera indices and stream URLs, and name them without credentials."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mmrahp.utils.errors import InputError

VIDEO_SUFFIXES = (
    '.3gp', '.asf', '.avi', '.flv', '.h264', '.h265', '.hevc', '.m2ts', '.m4v', '.mjpeg', '.mkv',
    '.mov', '.mp4', '.mpeg', '.mpg', '.mts', '.mxf', '.ogv', '.ts', '.webm', '.wmv', '.y4m',
)  # fmt: skip
URL_SCHEMES = ('http', 'https', 'rtmp', 'rtmps', 'rtsp', 'rtsps', 'tcp', 'udp')

_CAMERA = re.compile(r'(?:/dev/video|camera://)?([0-9]{1,2})')
# Mistyped URLs match too (one slash, no scheme), so that no message about a path repeats them.
_URL_PREFIX = re.compile(r'[a-z][a-z0-9+.-]+:/|[^/\\:]+:[^\\].*@', re.IGNORECASE)
_URL = re.compile(
    r'([a-z]+)://(?:[^/?#]*@)?([\w.-]+|\[[0-9a-f:.]+])(:\d+)?([/?#].*)?', re.IGNORECASE
)


@dataclass(frozen=True)
class VideoSource:
    """A file, a camera or a URL.

    Attributes:
        name: What messages and outputs call it. Of a URL, only the scheme, host and port: cameras
            also take passwords and stream keys in the path and the query.
        location: The path, the camera's index or the complete URL.
    """

    kind: Literal['file', 'camera', 'url']
    name: str
    location: str = field(repr=False)

    @property
    def is_regular_file(self) -> bool:
        return self.kind == 'file' and os.path.isfile(self.location)


def parse_source(source: str | int | os.PathLike | VideoSource) -> VideoSource:
    """Classify an input. The name of an existing file or directory is never a camera or a URL."""
    if isinstance(source, VideoSource):
        return source
    text = str(source) if isinstance(source, int) else os.fspath(source)
    is_path = not isinstance(source, int) and (os.path.isfile(text) or os.path.isdir(text))
    if not is_path and (match := _CAMERA.fullmatch(text)):
        return VideoSource('camera', f'camera://{int(match[1])}', str(int(match[1])))
    if not is_path and _URL_PREFIX.match(text.strip()):
        return _parse_url(text.strip())
    return VideoSource('file', text, text)


def has_video_suffix(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES and not os.path.isdir(path)


def _parse_url(url: str) -> VideoSource:
    match = _URL.fullmatch(url)
    if not match or match[1].lower() not in URL_SCHEMES:
        raise InputError(
            'an input is neither a file nor a URL of the form SCHEME://[USER:PASSWORD@]HOST[:PORT]/'
            f'PATH, where SCHEME is one of {", ".join(URL_SCHEMES)}; percent-encode / ? and # in a '
            'password'
        )
    # In rtsp://admin:12/34@host, what parses as the host and port is a user name and a password.
    if '@' in (match[4] or ''):
        raise InputError(
            'a URL has an @ after a /, ? or #, so its host is ambiguous; write an @ in its path or '
            'query as %40, and / ? # in a password as %2F %3F %23'
        )
    scheme = match[1].lower()
    return VideoSource('url', f'{scheme}://{match[2]}{match[3] or ""}', scheme + url[len(scheme) :])
