"""The shapes of request bodies. Ranges are for `SamplingParams` and `Intake` to check."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from jaxserve.checks import brief
from jaxserve.errors import RequestError
from jaxserve.server.unsupported import refuse_unsupported


def _must_be(expected: str) -> WrapValidator:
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


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _take_null_as_absent(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class StreamOptions(_Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(_Schema):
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
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[Text | list[Text] | None, _must_be("one or more Unicode strings")] = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    def sampling_arguments(self) -> dict[str, Any]:
        """Those that the request gave."""
        given = self.model_fields_set & SamplingFields.model_fields.keys()
        arguments = {name: getattr(self, name) for name in given}
        if self.logit_bias is not None:
            arguments["logit_bias"] = {_token_id(k): v for k, v in self.logit_bias.items()}
        return arguments


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise RequestError("logit_bias", f"must have token ids as keys, not {brief(key)}") from None


class GenerationRequest(SamplingFields):
    model: str | None = None
    request_id: Text | None = None
    priority: int = 0
    cache_salt: Text | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict):
            refuse_unsupported(body)
        return body

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options", "needs stream to be true")
        return self


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        str | list[int] | list[str] | list[list[int]],
        _must_be("a string, a list of token ids, or a list of either"),
    ]
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[dict[str, str]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
