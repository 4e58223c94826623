"""The fields that the wire formats' bodies share. Ranges are for the engine's own checks."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from jaxserve.chat.conversation import Conversation, Tool
from jaxserve.chat.images import holds_image
from jaxserve.errors import RequestError
from jaxserve.requests.sampling_params import MAX_STOPS
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.server.api.unsupported import Refused, note_ignored, refuse_unsupported
from jaxserve.server.endpoint import MAX_ID_LENGTH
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
Name = Annotated[Text, Field(min_length=1)]
MAX_TOOLS = 4096


def _whole(value: Any) -> Any:
    is_exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_exact else value


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields of the wire format that change no output, and so are ignored with no warning."""

    @model_validator(mode="wrap")
    @classmethod
    def _read_as_clients_mean(cls, body: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Null is absent, and 3.0 is 3."""
        if not isinstance(body, dict):
            return handler(body)
        given = {name: _whole(value) for name, value in body.items() if value is not None}
        parsed = handler(given)  # First, since a union also tries the members that don't fit.
        known = {field.alias or name for name, field in cls.model_fields.items()}
        note_ignored(name for name in given if name not in known and name not in cls.harmless)
        return parsed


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
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: dict[str, Any] = {}
    misplaced_schema: Any = Field(None, alias="schema")
    # A structural tag has either the first of these, or the other two.
    format: dict[str, Any] | None = None
    structures: List[dict[str, Any]] | None = None
    triggers: List[str] | None = None

    def form(self) -> dict[str, Any]:
        """As arguments of `StructuredOutputsParams`."""
        if self.misplaced_schema is not None:
            raise RequestError(
                "response_format", 'takes a schema as json_schema.schema, with type "json_schema"'
            )
        if self.type == "json_schema":
            if (schema := self.json_schema.get("schema")) is None:
                raise RequestError("response_format", "needs json_schema.schema")
            return {"json": schema}
        if self.type == "structural_tag":
            given = self.model_fields_set & {"type", "format", "structures", "triggers"}
            return {"structural_tag": {name: getattr(self, name) for name in sorted(given)}}
        return {"json_object": True} if self.type == "json_object" else {}


class Function(Schema):
    name: Name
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
    refused: ClassVar[Mapping[str, Refused]] = {}

    model: str | None = None

    @property
    def has_images(self) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict):
            refuse_unsupported(body, cls.model_fields, cls.refused)
        return body


class TemplateFields(ModelRequest):
    """vLLM's own, which every wire format for chat takes."""

    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    add_special_tokens: bool | None = None

    @property
    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget


class ConversationFields(TemplateFields):
    """What a chat template is given, as chat completions name it."""

    messages: List[dict[str, Any]]
    tools: Annotated[List[ToolSchema], Field(max_length=MAX_TOOLS)] = []
    documents: List[Annotated[dict[str, str], Field(fail_fast=True)]] | None = None
    reasoning_effort: Text | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def has_images(self) -> bool:
        return holds_image(self.messages)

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
            thinking_budget=self.thinking_budget,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.adds_turn,
            continue_final_message=self.continue_final_message,
        )


_KEYS = {field.name for field in fields(StructuredOutputsParams)}


class SamplingRequest(ModelRequest, SamplingFields):
    """What every request for text takes, whatever its wire format."""

    format_field: ClassVar[str]
    """The wire format's own field for the form of an answer."""

    request_id: Annotated[Text, Field(max_length=MAX_ID_LENGTH)] | None = None
    priority: int = 0
    cache_salt: Text | None = None
    stream: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    structured_outputs: dict[str, Any] | None = None

    @property
    def may_need_a_grammar(self) -> bool:
        causes = {"structured_outputs", "tools", "thinking", "thinking_token_budget"}
        return bool(self.model_fields_set & {self.format_field, *causes})

    @property
    def has_own_length(self) -> bool:
        """Whether it is refused for a length that doesn't fit. Otherwise the length shrinks."""
        return self.max_tokens is not None or self.max_completion_tokens is not None

    @abstractmethod
    def answer_form(self) -> dict[str, Any]:
        """What `format_field` asks for, as arguments of `StructuredOutputsParams`."""

    def structure(self) -> StructuredOutputsParams | None:
        given = {k: v for k, v in (self.structured_outputs or {}).items() if v is not None}
        if unknown := [key for key, value in given.items() if value and key not in _KEYS]:
            raise RequestError("structured_outputs", f"doesn't support {brief(unknown[0])}")
        for key, value in self.answer_form().items():
            if given.setdefault(key, value) != value:
                raise RequestError(self.format_field, "differs from structured_outputs: give one")
        if isinstance(given.get("structural_tag"), dict):
            given["structural_tag"] = json.dumps(given["structural_tag"])
        if not given:
            return None
        return StructuredOutputsParams(**{key: given[key] for key in given.keys() & _KEYS})

    def own_names(self) -> dict[str, str]:
        """The request's name for each field that the engine may complain of."""
        names = {}
        if not self.structured_outputs:
            names["structured_outputs"] = self.format_field
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names


class GenerationRequest(SamplingRequest):
    """What OpenAI's completions and chat completions add."""

    format_field = "response_format"

    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text", schema=None)

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options", "needs stream to be true")
        return self

    def answer_form(self) -> dict[str, Any]:
        return self.response_format.form()
