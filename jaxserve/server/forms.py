"""`response_format` and `structured_outputs`, as the engine takes them."""

from dataclasses import fields

from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.server.schemas import GenerationRequest
from jaxserve.utils.checks import brief

_KEYS = {field.name for field in fields(StructuredOutputsParams)}


def requested_form(request: GenerationRequest) -> StructuredOutputsParams | None:
    given = {k: v for k, v in (request.structured_outputs or {}).items() if v is not None}
    if unknown := [key for key, value in given.items() if value and key not in _KEYS]:
        raise RequestError("structured_outputs", f"doesn't support {brief(unknown[0])}")
    if (wanted := request.response_format).misplaced_schema is not None:
        raise RequestError(
            "response_format", 'takes a schema as json_schema.schema, with type "json_schema"'
        )
    if wanted.type == "json_object":
        given["json_object"] = True
    elif wanted.type == "json_schema":
        if (schema := wanted.json_schema.get("schema")) is None:
            raise RequestError("response_format", "needs json_schema.schema")
        if given.setdefault("json", schema) != schema:
            raise RequestError("response_format", "differs from structured_outputs: give one")
    if not given:
        return None
    return StructuredOutputsParams(**{key: given[key] for key in given.keys() & _KEYS})


def length_names(request: GenerationRequest) -> dict[str, str]:
    return {} if request.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}


def form_names(request: GenerationRequest) -> dict[str, str]:
    """The request's name for a field that the engine may complain of."""
    return {} if request.structured_outputs else {"structured_outputs": "response_format"}
