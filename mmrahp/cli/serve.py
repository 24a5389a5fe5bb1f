"""`mmrahp serve`: the web page and the HTTP API."""

import argparse
import ipaddress
import re
import socket
import sys
import threading
from typing import TYPE_CHECKING

from mmrahp.cli.predict import add_model_arguments, parse_positive_integer
from mmrahp.utils.errors import InputError
from mmrahp.utils.extras import require_extra
from mmrahp.utils.imports import add_import_argument

if TYPE_CHECKING:
    from mmrahp.apis.inferencer import SceneGraphInferencer
    from mmrahp.apis.search import ImageIndex

# option: (field of Limits, metavar, help)
_LIMIT_OPTIONS = {
    '--max-upload': ('max_upload_mb', 'MB', 'maximum request size (default: 100)'),
    '--max-queue': ('max_queue_size', 'N', 'maximum running and waiting requests (default: 32)'),
    '--max-objects': ('max_objects', 'N', 'maximum object names in a request (default: 2000)'),
    '--max-predicates': ('max_predicates', 'N', 'maximum predicates in a request (default: 500)'),
    '--timeout': ('request_timeout', 'SECONDS', 'maximum duration of a request (default: 300)'),
    '--upload-timeout': ('upload_timeout', 'SECONDS', 'maximum stall of an upload (default: 15)'),
}
_PUBLIC_HOST = re.compile(r'(?:https?://)?((?:[\w.-]+|\[[\da-f:]+\])(?::(\d+))?)/?', re.ASCII)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        'serve',
        help='serve a web page and an HTTP API',
        description='Serve an interactive web page and an HTTP API (see /docs).',
    )
    parser.add_argument('--host', default='127.0.0.1', help='default: this machine only')
    parser.add_argument('--port', type=int, default=8000, help='default: 8000; 0 picks a free one')
    parser.add_argument(
        '--index', metavar='DIRECTORY', help='search this index, which `mmrahp index` wrote'
    )
    parser.add_argument(
        '--allowed-host',
        action='append',
        default=[],
        type=_parse_public_host,
        metavar='NAME[:PORT]',
        help='the host at which browsers reach this server through a proxy; repeatable',
    )
    for option, (field, metavar, description) in _LIMIT_OPTIONS.items():
        parser.add_argument(
            option, dest=field, type=parse_positive_integer, metavar=metavar, help=description
        )
    add_model_arguments(parser)
    add_import_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    # Before the model loads, so that a port in use is reported immediately.
    with _open_listener(args.host, args.port) as listener:
        from tqdm import tqdm

        with require_extra('serve'):
            from mmrahp.apis.server import Limits, create_app, create_server

        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        limits = Limits(
            allowed_hosts=(
                (*Limits.allowed_hosts, address) if is_local or args.allowed_host else ('*',)
            ),
            public_hosts=args.allowed_host,
            **{f: getattr(args, f) for f, _, _ in _LIMIT_OPTIONS.values() if getattr(args, f)},
        )
        inferencer, index = _load_model(args)
        app = create_app(inferencer, limits, index)
        if not is_local:
            print(
                'mmrahp: warning: other machines can connect, with no authentication',
                file=sys.stderr,
            )
        host = f'[{address}]' if ':' in address else address
        print(f'Serving on http://{host}:{port} (Ctrl+C stops it)', file=sys.stderr, flush=True)
        # The default lock is a semaphore, which is reported as leaked after SIGTERM.
        tqdm.set_lock(threading.RLock())
        create_server(app).run([listener])


def _load_model(args: argparse.Namespace) -> tuple[SceneGraphInferencer, ImageIndex | None]:
    from mmrahp.apis.inferencer import SceneGraphInferencer
    from mmrahp.apis.search import ImageIndex

    if args.index is None:
        return SceneGraphInferencer(args.model, args.device, args.bank), None
    # Without `--model`, the index names its own.
    model = SceneGraphInferencer(args.model, args.device, args.bank) if args.bank else args.model
    index = ImageIndex(args.index, model, args.device)
    return index.inferencer, index


def _parse_public_host(text: str) -> str:
    """Return the ``NAME[:PORT]`` of a host, or of a URL as copied from the address bar."""
    match = _PUBLIC_HOST.fullmatch(text.strip().lower())
    if not match or int(match[2] or 0) > 65535:
        raise argparse.ArgumentTypeError(f'{text!r} is not an ASCII host name, or NAME:PORT')
    return match[1]


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ':' in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f'cannot listen on {host}:{port}: {error}') from error
