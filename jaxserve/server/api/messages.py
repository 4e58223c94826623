"""Anthropic's /v1/messages and /v1/messages/count_tokens"""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator
from pydantic_core import from_json

from jaxserve.chat.conversation import Conversation, Tool, ToolChoice
from jaxserve.chat.images import holds_image
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.sampling_params import MAX_STOPS
from jaxserve.server.api.blocks import CHAT_ONLY, AssistantParts, Block, BlockEndpoint
from jaxserve.server.api.schemas import (
    MAX_TOOLS,
    List,
    Name,
    Schema,
    TemplateFields,
    Text,
    must_be,
)
from jaxserve.server.api.tokenize import chat_tokens
from jaxserve.server.api.turns import TurnRequest
from jaxserve.server.api.unsupported import Refused
from jaxserve.server.encoding import Json, json_response, named_event, to_json
from jaxserve.server.errors import GenerationError, anthropic_error_body
from jaxserve.server.middleware.body_limits import ParsingAside
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.checks import brief

# Claude Code sends this as a system block. It differs between requests, and would spoil the cache.
_BILLING_NOTE = "x-anthropic-billing-header:"
_KEEP_ALL = {"type": "clear_thinking_20251015", "keep": "all"}
_NO_EDITS: tuple[Json, ...] = {}, {"edits": []}, {"edits": [_KEEP_ALL]}
_DELTA_FIELDS = {
    "reasoning": '"type":"thinking_delta","thinking"',
    "text": '"type":"text_delta","text"',
    "call": '"type":"input_json_delta","partial_json"',
}


class ClientTool(Schema):
    """A tool that the client defines and runs."""

    harmless = "type", "cache_control", "defer_loading", "eager_input_streaming", "allowed_callers"

    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: List[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, tool: Any) -> Any:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in (None, "custom"):
            problem = f"of type {brief(kind)} are not supported: use one with an input_schema"
            raise RequestError("tools", problem)
        return tool

    def tool(self) -> Tool:
        description = self.description
        if self.input_examples:  # Chat templates have no other place for them.
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExample inputs: {examples}".lstrip()
        return Tool(
            name=self.name,
            description=description,
            parameters=self.input_schema,
            is_strict=self.strict,
        )


class Choice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    effort: Text | None = None
    format: OutputFormat | None = None


class PromptFields(TemplateFields):
    """What both routes take."""

    refused = CHAT_ONLY | {
        "container": Refused("tools that the client runs"),
        "mcp_servers": Refused("tools that the client runs"),
        "context_management": Refused("a shorter conversation", neutral=_NO_EDITS),
        "output_format": Refused("output_config.format"),
        "response_format": Refused("output_config.format"),
        "reasoning": Refused("thinking"),
        "reasoning_effort": Refused("output_config.effort"),
        "parallel_tool_calls": Refused("tool_choice.disable_parallel_tool_use", neutral=(True,)),
    }
    harmless = *refused, "metadata", "cache_control", "service_tier", "speed", "inference_geo"

    messages: List[dict[str, Any]]
    system: Annotated[Text | List[dict[str, Any]], must_be("a string or a list of blocks")] = ""
    tools: Annotated[List[ClientTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Choice = Choice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _check_tool_choice(self) -> Self:
        if (self.tool_choice.type == "tool") != (self.tool_choice.name is not None):
            raise RequestError("tool_choice", 'takes a name with the type "tool", and only then')
        return self

    @property
    def has_images(self) -> bool:
        return holds_image(self.messages)

    def conversation(self) -> Conversation:
        texts = [_text_of(block, "system") for block in _blocks(self.system)]
        system = "\n".join(text for text in texts if not text.startswith(_BILLING_NOTE))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        if not self.messages:
            raise RequestError("messages", "must be a non-empty list")
        for message in self.messages:
            messages += _chat_messages(message)
        # A last message of the assistant's is the start of the reply.
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if is_begun and not messages[-1]["content"]:
            is_begun, messages = False, messages[:-1]
        variables, budget = self.chat_template_kwargs, self.thinking_budget
        if self.thinking:
            variables = {"enable_thinking": self.thinking.type != "disabled"} | variables
            if self.thinking.type != "disabled" and self.thinking.budget_tokens is not None:
                budget = self.thinking.budget_tokens
        return Conversation(
            messages=messages,
            tools=[tool.tool() for tool in self.tools],
            reasoning_effort=self.output_config.effort,
            thinking_budget=budget,
            variables=variables,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
        )


class MessagesRequest(PromptFields, TurnRequest):
    format_field = "output_config"

    max_tokens: int
    stop_sequences: Annotated[List[Text], Field(max_length=MAX_STOPS)] = Field(default_factory=list)

    @property
    def has_own_length(self) -> bool:
        """Agents ask for tens of thousands of tokens, whatever the window has left."""
        return False

    def sampling_arguments(self) -> dict[str, Any]:
        arguments = super().sampling_arguments()
        if self.stop_sequences:
            arguments["stop"] = self.stop_sequences
        return arguments

    def own_names(self) -> dict[str, str]:
        """The prompt keeps its name, since Anthropic's clients look for "prompt is too long"."""
        names = super().own_names()
        if self.stop_sequences:
            names["stop"] = "stop_sequences"
        if self.thinking:
            names["thinking_token_budget"] = "thinking.budget_tokens"
        return names

    def answer_form(self) -> dict[str, Any]:
        wanted = self.output_config.format
        return {"json": wanted.json_schema} if wanted else {}

    def choice_of_tools(self) -> ToolChoice:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolChoice("required", choice.name)
        is_parallel = not choice.disable_parallel_tool_use
        if choice.type == "any":
            return ToolChoice("required", is_parallel=is_parallel)
        return ToolChoice(choice.type, is_parallel=is_parallel)


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        problem = f"must have content that is a string or a list of blocks, not {brief(content)}"
        raise RequestError("messages", problem)
    return content


def _chat_messages(message: Json) -> list[Json]:
    """One of Anthropic's messages as a template reads it, where a tool's result is a message."""
    role, blocks = message.get("role"), _blocks(message.get("content"))
    if role == "assistant":
        return [_assistant_message(blocks)]
    if role not in ("user", "system"):
        raise RequestError("messages", f"must have a role of user or assistant, not {brief(role)}")
    messages: list[Json] = []
    parts = []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = list(map(_part_of, _blocks(block.get("content") or "")))
                if block.get("is_error"):
                    has_text = isinstance(result[0], str)
                    result[:has_text] = [f"Error: {result[0]}" if has_text else "Error:"]
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case _:
                parts.append(_part_of(block))
    if parts or not messages:
        messages.append({"role": role, "content": parts})
    return messages


def _part_of(block: Any) -> str | Json:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": url}
        case {"type": "image"}:
            raise RequestError("messages", "can hold an image only with a base64 or url source")
    return _text_of(block)


def _assistant_message(blocks: list[Any]) -> Json:
    parts = AssistantParts()
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                parts.thoughts.append(thought)
            case {"type": "redacted_thinking"}:  # Only the server that wrote it can read it.
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                parts.add_call(call_id, name, given)
            case _:
                parts.texts.append(_text_of(block))
    return parts.message()


def _text_of(block: Any, field: str = "messages") -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:  # The prompt has every tool.
            return name
        case {"type": "text" | "thinking" | "tool_use" | "tool_result" as kind}:
            problem = f"can't hold this {kind} block: it lacks a field, or is in the wrong place"
            raise RequestError(field, problem)
        case {"type": kind}:
            raise RequestError(field, f"can't hold a block of type {brief(kind)}: use text")
    raise RequestError(field, f"can't hold a block without a type: {brief(block)}")


def message_routes(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=ParsingAside)

    @router.post("/v1/messages")
    async def create_message(body: MessagesRequest, http: Request) -> Response:
        return await Messages.serve(model, body, http)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: PromptFields) -> Response:
        await model.check_name(body.model)
        return json_response({"input_tokens": await to_thread.run_sync(_count, model, body)})

    return router


def _count(model: ServedModel, body: PromptFields) -> int:
    return len(chat_tokens(model, body.conversation(), body.add_special_tokens or False))


class Messages(BlockEndpoint):
    def __init__(
        self, model: ServedModel, body: MessagesRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        if body.thinking and model.chat_settings.reasoning_format is None:
            # Agents send a budget to every model, and one that doesn't think is within it.
            body.thinking.budget_tokens = None
        super().__init__(model, body, request_id, lora)
        self._header = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
        }
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._max_tokens, self._window = body.max_tokens, model.limits.max_model_len

    def reply(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        ending = {"usage": self._usage(), "weight_version": self.weight_version}
        return self._header | {"content": content} | self._why_it_stopped() | ending

    def reply_started(self) -> str:
        unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._header | unknown | {"usage": self._usage()}
        return named_event({"type": "message_start", "message": message})

    def block_started(self, block: Block) -> str:
        empty: Json = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            empty = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
        return named_event(
            {"type": "content_block_start", "index": block.index, "content_block": empty}
        )

    def block_grew(self, block: Block, text: str) -> str:
        if block.kind == "reasoning" and self._hides_thinking:
            return ""
        return _delta(block, f"{_DELTA_FIELDS[block.kind]}:{to_json(text)}")

    def block_ended(self, block: Block) -> str:
        written = ""
        if block.kind == "reasoning":
            written = _delta(block, f'"type":"signature_delta","signature":"{block.id}"')
        return written + named_event({"type": "content_block_stop", "index": block.index})

    def reply_ended(self) -> str:
        ending = {"delta": self._why_it_stopped(), "usage": self._usage()}
        written = named_event(
            {"type": "message_delta", **ending, "weight_version": self.weight_version}
        )
        return written + named_event({"type": "message_stop"})

    def reply_failed(self, error: Exception) -> str:
        return named_event(anthropic_error_body(error))

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            # The signature proves nothing, but clients send back only a thought that has one.
            thought = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": thought, "signature": block.id}
        if block.kind == "call":
            call = {"type": "tool_use", "id": block.call_id, "name": block.name}
            return {**call, "input": _input_of(block)}
        return {"type": "text", "text": block.text}

    def _why_it_stopped(self) -> Json:
        sequence = None
        if self.finish_reason == "length":
            is_full = self.prompt_tokens + self.output_tokens >= self._window
            is_early = is_full and self.output_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        elif isinstance(self.stop_reason, str):
            reason, sequence = "stop_sequence", self.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens()},
        }


def _delta(block: Block, fields: str) -> str:
    """Deltas are nearly all of a stream, so they are written without building an object."""
    data = f'{{"type":"content_block_delta","index":{block.index},"delta":{{{fields}}}}}'
    return f"event: content_block_delta\ndata: {data}\n\n"


def _input_of(call: Block) -> Json:
    """A call that was cut short keeps its whole values, as in a stream that the SDK gathers."""
    if call.is_cut_short:
        with suppress(ValueError):
            return from_json(call.text, allow_partial=True)
        return {}
    try:
        arguments = json.loads(call.text or "{}")
        to_json(arguments)  # A number such as 1e999 is read as infinity, which JSON can't hold.
    except (ValueError, RecursionError) as error:
        raise GenerationError(f"the model's arguments for a tool are not JSON: {error}") from None
    return arguments
