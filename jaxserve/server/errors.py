"""Turns every failure into an error body of vLLM's shape, or for its clients of Anthropic's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from jaxserve.errors import EngineStoppedError, RequestError
from jaxserve.server.encoding import Json, json_response
from jaxserve.utils.checks import brief

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class UnknownModelError(RequestError):
    pass


class GenerationError(RuntimeError):
    """One request failed while it ran. The engine goes on."""


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """An error names a field as the request did, where the engine has another name for it."""
    try:
        yield
    except RequestError as error:
        raise RequestError(names.get(error.field, error.field), error.problem) from None


def handle_errors(app: FastAPI) -> None:
    # Starlette logs what reaches the handler of `Exception`, so expected errors are named too.
    for kind in (
        RequestError,
        RequestValidationError,
        HTTPException,
        EngineStoppedError,
        GenerationError,
        Exception,
    ):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


def error_response(error: Exception, scope: Scope) -> Response:
    """In the shape that the sender of that request reads."""
    body = error_body(error)
    status = body["error"]["code"]
    response = json_response(anthropic_error_body(error) if is_anthropic(scope) else body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def is_anthropic(scope: Scope) -> bool:
    """Its SDK also calls routes that it shares with OpenAI's, and always sends that header."""
    is_own_route = scope["path"].endswith(("/v1/messages", "/v1/messages/count_tokens"))
    return is_own_route or "anthropic-version" in Headers(scope=scope)


def anthropic_error_body(error: Exception) -> Json:
    fault = error_body(error)["error"]
    kind = _ANTHROPIC_TYPES.get(fault["code"], "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": fault["message"]}}


def error_body(error: Exception) -> Json:
    match error:
        case UnknownModelError():
            return _body(404, "NotFoundError", str(error), error.field)
        case RequestError():
            return _body(400, "BadRequestError", str(error), error.field)
        case RequestValidationError():
            return _schema_error_body(error.errors()[0])
        case HTTPException():
            return _body(error.status_code, HTTPStatus(error.status_code).phrase, error.detail)
        case EngineStoppedError():
            return _body(503, "ServiceUnavailableError", str(error))
        case GenerationError():
            return _body(500, "InternalServerError", str(error))
    return _body(500, "InternalServerError", "the server failed; its log has the cause")


def _schema_error_body(fault: Json) -> Json:
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return error_body(cause)
    _, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return _body(400, "Bad Request", f"the body is not valid JSON: {cause} (at {path[0]})")
    if not path:
        return _body(400, "Bad Request", "the body must be a JSON object, sent as application/json")
    if fault["type"] == "missing":
        problem = "is required"
    else:
        problem = cause or f"{fault['msg'].removeprefix('Input ')}, not {brief(fault['input'])}"
    return _body(400, "Bad Request", f"{'.'.join(map(str, path))} {problem}", path[0])


def _body(status: int, kind: str, message: str, field: str | None = None) -> Json:
    # A message may quote the request, and strict parsers refuse a lone surrogate.
    message = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}
