"""The middleware that keeps other web sites from using the server through a visitor's browser."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmrahp.apis.server.errors import build_error_response
from mmrahp.apis.server.limits import Limits

# Content security policies that block other hosts. Swagger UI needs inline scripts, and displays
# an image response through a blob URL.
_PAGE_CSP = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_DOCS_CSP = "default-src 'self' data: blob: 'unsafe-inline'; frame-ancestors 'none'"
_DEFAULT_PORTS = {'http': 80, 'https': 443}


class AccessMiddleware:
    """Rejects unknown hosts and cross-origin POST requests, and sets the content policy."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self._public_hosts = [_parse_url(f'//{host}') for host in limits.public_hosts]
        self._host_names = {*limits.allowed_hosts, *(name for name, _ in self._public_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope['type'] != 'http':
            return await self._app(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message['type'] == 'http.response.start':
                policy = _DOCS_CSP if scope['path'] == '/docs' else _PAGE_CSP
                headers = MutableHeaders(scope=message)
                headers['Content-Security-Policy'] = policy
                # Without it, a browser would mix cached modules of two releases.
                headers.setdefault('Cache-Control', 'no-cache')
            await send(message)

        rejection = self._validate_request(scope['method'], Headers(scope=scope))
        await (rejection or self._app)(scope, receive, send_with_policy)

    def _validate_request(self, method: str, headers: Headers) -> Response | None:
        host, origin = headers.get('host', ''), headers.get('origin')
        if self._host_names.isdisjoint({'*', _parse_url(f'//{host}')[0]}):
            return build_error_response(
                400, f'the host {host!r} is not allowed; if it is your proxy, see --allowed-host'
            )
        if method != 'POST' or not origin:
            return None
        # This header also separates the ports of one allowed name. Browsers omit it on plain HTTP.
        is_foreign = headers.get('sec-fetch-site') in ('cross-site', 'same-site')
        if is_foreign or not (
            origin.partition('://')[2] == host or _matches_host(origin, self._public_hosts)
        ):
            return build_error_response(
                403,
                f'cross-origin POST requests are not allowed; if {origin!r} is your proxy, '
                'see --allowed-host',
            )
        return None


def _matches_host(origin: str, hosts: Sequence[tuple[str | None, int | None]]) -> bool:
    name, port = _parse_url(origin)
    return name is not None and ((name, port) in hosts or (name, None) in hosts)


def _parse_url(url: str) -> tuple[str | None, int | None]:
    """Return the host name and the port, or (None, None) for a malformed ``url``."""
    try:
        parts = urlsplit(url)
        return parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None, None
