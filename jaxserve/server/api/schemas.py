"""The fields that OpenAI's bodies share. Ranges are for the engine's own checks."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from jaxserve.chat.conversation import Conversation, Tool
from jaxserve.errors import RequestError
from jaxserve.requests.sampling_params import MAX_STOPS
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.server.api.unsupported import note_ignored, refuse_unsupported
from jaxserve.utils.checks import brief


def must_be(expected: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {expected}, not {brief(value)}") from None

    return WrapValidator(validate)


def _without_lone_surrogates(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has a lone surrogate at index {error.start}") from None
    return text


Text = Annotated[str, AfterValidator(_without_lone_surrogates)]
T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
"""One error, and not one for each item."""
Texts = Annotated[List[Text], Field(max_length=MAX_STOPS)]
MAX_TOOLS, MAX_ID_LENGTH = 4096, 1024


def _whole(value: Any) -> Any:
    is_exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_exact else value


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_as_clients_mean(cls, body: Any) -> Any:
        """Null is absent, and 3.0 is 3."""
        if not isinstance(body, dict):
            return body
        known = {field.alias or name for name, field in cls.model_fields.items()}
        note_ignored(name for name in body if name not in known and body[name] is not None)
        return {name: _whole(value) for name, value in body.items() if value is not None}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Schema):
    """The fields that `SamplingParams` takes under the same names."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: List[int] | None = None
    bad_words: Texts | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[
        Text | Texts | None, must_be(f"one or more Unicode strings, up to {MAX_STOPS}")
    ] = None
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    def sampling_arguments(self) -> dict[str, Any]:
        """Those that the request gave."""
        given = self.model_fields_set & SamplingFields.model_fields.keys()
        arguments = {name: getattr(self, name) for name in given}
        if "max_completion_tokens" in arguments:
            arguments["max_tokens"] = arguments.pop("max_completion_tokens")
        if self.logit_bias is not None:
            arguments["logit_bias"] = {_token_id(k): v for k, v in self.logit_bias.items()}
        return arguments


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise RequestError("logit_bias", f"must have token ids as keys, not {brief(key)}") from None


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}
    misplaced_schema: Any = Field(None, alias="schema")


class Function(Schema):
    name: Annotated[Text, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolSchema(Schema):
    type: Literal["function"] = "function"
    function: Function

    def tool(self) -> Tool:
        own = self.function
        return Tool(
            name=own.name,
            description=own.description,
            parameters=own.parameters,
            is_strict=own.strict,
        )


class ModelRequest(Schema):
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict):
            refuse_unsupported(body)
        return body


class ConversationFields(ModelRequest):
    """What a chat template is given."""

    messages: List[dict[str, Any]]
    tools: Annotated[List[ToolSchema], Field(max_length=MAX_TOOLS)] = []
    documents: List[Annotated[dict[str, str], Field(fail_fast=True)]] | None = None
    reasoning_effort: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @property
    def adds_turn(self) -> bool:
        given = self.add_generation_prompt
        return not self.continue_final_message if given is None else given

    def conversation(self) -> Conversation:
        return Conversation(
            messages=self.messages,
            tools=[schema.tool() for schema in self.tools],
            documents=self.documents,
            reasoning_effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.adds_turn,
            continue_final_message=self.continue_final_message,
        )


class GenerationRequest(ModelRequest, SamplingFields):
    request_id: Annotated[Text, Field(max_length=MAX_ID_LENGTH)] | None = None
    priority: int = 0
    cache_salt: Text | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    response_format: ResponseFormat = ResponseFormat(type="text", schema=None)
    structured_outputs: dict[str, Any] | None = None

    @property
    def may_need_a_grammar(self) -> bool:
        return bool(self.model_fields_set & {"response_format", "structured_outputs", "tools"})

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options", "needs stream to be true")
        return self


_KEYS = {field.name for field in fields(StructuredOutputsParams)}


def requested_structure(request: GenerationRequest) -> StructuredOutputsParams | None:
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


def structure_names(request: GenerationRequest) -> dict[str, str]:
    """The request's name for a field that the engine may complain of."""
    return {} if request.structured_outputs else {"structured_outputs": "response_format"}
