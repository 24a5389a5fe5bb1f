"""The middleware that bounds the number, size and duration of POST requests."""

import asyncio
from collections.abc import Mapping

from fastapi import HTTPException, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmrahp.apis.server.errors import build_error_response
from mmrahp.apis.server.limits import Limits

# A body that is not a form is parsed on the event loop, where it delays every other client.
MAX_JSON_MB = 1
# A slower upload times out even if it never stalls.
MIN_UPLOAD_BYTES_PER_SECOND = 2000

_RETRY_HEADERS: Mapping[str, str] = {'Retry-After': '2'}


class _RequestBody:
    """Receives a body, and raises an ``HTTPException`` if it is too large or too slow."""

    def __init__(self, headers: Headers, receive: Receive, limits: Limits) -> None:
        is_form = headers.get('content-type', '').lower().startswith('multipart/form-data')
        self._max_mb = limits.max_upload_mb if is_form else MAX_JSON_MB
        self._declared_size, self._received_size = int(headers.get('content-length', 0)), 0
        self._receive, self._timeout = receive, limits.upload_timeout
        self._remaining_seconds = limits.upload_timeout
        self.is_complete = asyncio.Event()

    async def receive(self) -> Message:
        self._validate_size(self._declared_size)
        get_time = asyncio.get_running_loop().time
        start = get_time()
        try:
            async with asyncio.timeout(self._remaining_seconds):
                message = await self._receive()
        except TimeoutError:
            cause = f'the upload stalled or was too slow for {self._timeout:g} seconds'
            raise HTTPException(408, cause, {'Connection': 'close'}) from None
        size = len(message.get('body', b''))
        self._received_size += size
        self._validate_size(self._received_size)
        gained_seconds = size / MIN_UPLOAD_BYTES_PER_SECOND - (get_time() - start)
        self._remaining_seconds = min(self._remaining_seconds + gained_seconds, self._timeout)
        if not message.get('more_body'):
            self.is_complete.set()
        return message

    def _validate_size(self, size: int) -> None:
        if size > self._max_mb * 10**6:
            raise HTTPException(413, f'the request exceeds the limit of {self._max_mb} MB')


class RequestQueueMiddleware:
    """Counts POST requests, and cancels one on a disconnect, a timeout or shutdown."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app, self._limits = app, limits
        self._size = 0  # Only the event loop accesses it.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope['type'] != 'http' or scope['method'] != 'POST':
            return await self._app(scope, receive, send)
        if self._size >= self._limits.max_queue_size:
            cause = f'{self._limits.max_queue_size} requests are waiting; try again shortly'
            return await build_error_response(503, cause, _RETRY_HEADERS)(scope, receive, send)
        self._size += 1
        try:
            await self._handle_request(scope, receive, send)
        finally:
            self._size -= 1

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _RequestBody(Headers(scope=scope), receive, self._limits)
        has_response = False

        async def send_response(message: Message) -> None:
            nonlocal has_response
            has_response = True
            await send(message)

        handler = asyncio.ensure_future(self._app(scope, body.receive, send_response))
        watchdog = asyncio.create_task(self._wait_for_abort(body, receive))
        try:
            await asyncio.wait([handler, watchdog], return_when=asyncio.FIRST_COMPLETED)
            error = watchdog.result() if watchdog.done() else None
        except asyncio.CancelledError:  # The server's graceful shutdown has timed out.
            error = build_error_response(503, 'the server is stopping', _RETRY_HEADERS)
        watchdog.cancel()
        if has_response or handler.done():
            return await handler
        handler.cancel()
        if error:
            await error(scope, receive, send)
        await asyncio.wait([handler])

    async def _wait_for_abort(self, body: _RequestBody, receive: Receive) -> Response | None:
        """Return None when the client disconnects, or an error when the request times out."""
        await body.is_complete.wait()
        try:
            async with asyncio.timeout(self._limits.request_timeout):
                await receive()  # The only message after a body is `http.disconnect`.
        except TimeoutError:
            return build_error_response(
                504,
                f'the request exceeded {self._limits.request_timeout:g} seconds (--timeout); '
                'the names encoded so far are cached, so repeat it to continue',
            )
        return None
