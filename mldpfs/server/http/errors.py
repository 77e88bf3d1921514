"""Translation of exceptions to HTTP responses with the JSON body `{"error": NAME, "message": TEXT}`."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import create_model
from starlette.exceptions import HTTPException
from starlette.responses import Response

from mldpfs import errors
from mldpfs.server.http.responses import JsonResponse
from mldpfs.server.limits import RequestTimeout, RequestTooLarge
from mldpfs.spec.redaction import PackRedacted

# Each exception type, its status and its name on the wire. The first match applies. A 502 is a problem between the
# server and its store.
_ERROR_TABLE: list[tuple[type[Exception], int, str]] = [
    (errors.InvalidArgument, 400, "InvalidArgument"),
    (errors.BadData, 400, "BadData"),
    (PackRedacted, 403, "PackRedacted"),
    (errors.NotPermitted, 403, "NotPermitted"),
    (errors.NotFound, 404, "NotFound"),
    (RequestTooLarge, 413, "TooLarge"),
    (errors.Corrupt, 502, "Corrupt"),
    (errors.AccessDenied, 502, "AccessDenied"),
    (errors.RequestFailed, 502, "RequestFailed"),
    (errors.UnsupportedFormat, 502, "UnsupportedFormat"),
    (errors.MissingDependency, 502, "MissingDependency"),
    (errors.StoreUnavailable, 503, "StoreUnavailable"),
    (RequestTimeout, 504, "TooSlow"),
]

ErrorBody = create_model("Refusal", error=(str, ...), message=(str, ...))  # "Refusal" is its name in OpenAPI


def make_error_response(
    status: int, error_name: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return JsonResponse({"error": error_name, "message": message}, status, headers)


def translate_error(error: Exception) -> Response:
    """Return the response for an mldpfs exception."""
    for error_type, status, error_name in _ERROR_TABLE:
        if isinstance(error, error_type):
            return make_error_response(status, error_name, str(error))
    return make_error_response(502, "MldpfsError", str(error))


def register_error_handlers(app: FastAPI) -> None:
    """Make every error response of `app` use the JSON error body."""

    @app.exception_handler(errors.MldpfsError)
    async def handle_mldpfs_error(_: Request, error: Exception) -> Response:
        return translate_error(error)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_: Request, error: Exception) -> Response:
        # uvicorn logs the exception, and then closes the connection.
        message = "internal server error: the server's stderr has the cause"
        return make_error_response(500, type(error).__name__, message, {"Connection": "close"})

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        causes = (f"{'.'.join(map(str, cause['loc'][1:]))}: {cause['msg']}" for cause in error.errors())
        return translate_error(errors.InvalidArgument("; ".join(causes)))

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no route for {request.method} {request.url.path}: /openapi.json lists the routes"
        return make_error_response(error.status_code, "NotFound", message, error.headers)
