"""The error responses of the HTTP API."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from mmrahp.apis.server.schemas import ErrorResponse
from mmrahp.utils.errors import InputError

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {'model': ErrorResponse, 'description': description}
    for status, description in {
        404: 'The id or the relation index is unknown',
        408: 'The upload stalled',
        413: 'The request is too large',
        422: 'The image or a field is invalid',
        503: 'The queue is full, or the server is stopping',
        504: 'The request timed out',
    }.items()
}


def build_error_response(
    status: int, cause: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    """Return an error in the format that every endpoint uses."""
    return JSONResponse({'detail': cause}, status, headers)


def add_error_handlers(app: FastAPI) -> None:
    """Report invalid input as status 422 with a one-line cause."""

    @app.exception_handler(InputError)
    async def handle_input_error(request: Request, error: InputError) -> Response:
        return build_error_response(422, str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        field = '.'.join(map(str, first_error['loc'][:2]))
        return build_error_response(422, f'{field}: {first_error["msg"]}')
