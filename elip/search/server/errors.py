"""Maps exceptions to HTTP responses. Every error response is JSON with the string `detail`."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from elip.errors import ElipError, IndexStorageError, NonFiniteError, first_line
from elip.runtime.progress import log
from elip.text import printable

MAX_DETAIL_CHARACTERS = 2000
MAX_VALIDATION_ERRORS = 3


def is_client_error(error: BaseException) -> bool:
    """Returns whether the request caused `error`. Any other exception is a server error."""
    return isinstance(error, ElipError) and not isinstance(error, IndexStorageError | NonFiniteError)


def make_error_response(status_code: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": printable(detail[:MAX_DETAIL_CHARACTERS])}, status_code, headers)


def log_server_error(request: Request, error: Exception) -> None:
    # repr() escapes line breaks and terminal control codes, which a path or an id in the message may contain.
    log.error(f"{request.method} {request.scope['path']!r} failed: {type(error).__name__}: {first_line(error)!r}")


def add_error_handlers(app: FastAPI) -> None:
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    app.add_exception_handler(ElipError, _handle_elip_error)
    app.add_exception_handler(Exception, _handle_unexpected_error)


async def _handle_validation_error(_: Request, error: Exception) -> JSONResponse:
    """FastAPI's default handler would echo the request, which may contain megabytes of images."""
    assert isinstance(error, RequestValidationError)
    problems = error.errors()[:MAX_VALIDATION_ERRORS]
    return make_error_response(422, "; ".join(f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems))


async def _handle_elip_error(request: Request, error: Exception) -> JSONResponse:
    if is_client_error(error):
        return make_error_response(422, str(error))
    log_server_error(request, error)
    return make_error_response(503, str(error))


async def _handle_unexpected_error(_: Request, error: Exception) -> JSONResponse:
    """Starlette then re-raises `error`, and uvicorn logs its traceback and closes the connection."""
    detail = f"Internal server error ({type(error).__name__}). The server's log has the traceback."
    return make_error_response(500, detail, {"Connection": "close"})
