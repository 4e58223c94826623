"""/v1/responses. It keeps no conversation: each request brings the whole of its own."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from jaxserve.chat.conversation import Conversation, Tool, ToolChoice
from jaxserve.chat.images import holds_image, is_image
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.api.blocks import CHAT_ONLY, AssistantParts, Block, BlockEndpoint
from jaxserve.server.api.schemas import MAX_TOOLS, List, Name, Schema, Text, must_be
from jaxserve.server.api.turns import TurnRequest
from jaxserve.server.api.unsupported import Refused
from jaxserve.server.encoding import Json, named_event, to_json
from jaxserve.server.errors import error_body
from jaxserve.server.middleware.body_limits import ParsingAside
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.checks import brief

_STATELESS = "input for the whole conversation, since the server keeps none"
_ROLES = "user", "assistant", "system", "developer"
_LIGHT_HEADER = 2**17  # About as many characters as take 2 ms to write twice.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ClientTool(Schema):
    """A tool that the client runs, as opposed to a hosted one."""

    harmless = "defer_loading", "output_schema", "allowed_callers"

    type: Literal["function", "namespace"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    tools: Annotated[List["ClientTool"], Field(max_length=MAX_TOOLS)] | None = None
    """A namespace's functions."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, tool: Any) -> Any:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in (None, "function", "namespace"):
            raise RequestError("tools", f"of type {brief(kind)} are not supported: use functions")
        return tool

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        if any(member.type == "namespace" for member in self.tools or ()):
            raise RequestError("tools", "can't have a namespace within a namespace")
        return self


class NamedFunction(Schema):
    type: Literal["function"]
    name: Name
    namespace: Name | None = None


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[List[NamedFunction], Field(max_length=MAX_TOOLS)]


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Text = "answer"
    description: Text | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Schema):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Schema):
    harmless = "summary", "generate_summary"

    effort: Text | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto"] | None = None


class ResponsesRequest(TurnRequest):
    format_field = "text"
    refused = CHAT_ONLY | {
        "previous_response_id": Refused(_STATELESS),
        "conversation": Refused(_STATELESS),
        "context_management": Refused(_STATELESS),
        "prompt": Refused("instructions and input"),
        "background": Refused("stream"),
        "moderation": Refused("a check in the client"),
        "truncation": Refused("truncate_prompt_tokens", neutral=("disabled",)),
        "messages": Refused("input"),
        "system": Refused("instructions"),
        "response_format": Refused("text.format"),
        "reasoning_effort": Refused("reasoning.effort"),
        "thinking": Refused("reasoning.effort"),
    }
    harmless = (
        *refused,
        *("store", "stream_options", "user", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "max_tool_calls",  # It counts only the calls of hosted tools.
    )

    input: Annotated[str | List[dict[str, Any]], must_be("a string or a list of items")]
    instructions: Text | None = None
    tools: Annotated[List[ClientTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedFunction | AllowedChoice,
        must_be('"none", "auto", "required", a named function or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: List[str] = Field(default_factory=list)
    metadata: Annotated[dict[Text, Text], Field(fail_fast=True)] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include", "can't have logprobs: use /v1/chat/completions")
        if len(self.functions) > MAX_TOOLS:
            raise RequestError("tools", f"hold over {MAX_TOOLS} functions")
        return self

    @cached_property
    def functions(self) -> list[tuple[str | None, ClientTool]]:
        """Each with the name of its namespace."""
        found: list[tuple[str | None, ClientTool]] = []
        for tool in self.tools:
            if tool.type == "namespace":
                found += [(tool.name, member) for member in tool.tools or ()]
            else:
                found.append((None, tool))
        return found

    @property
    def has_images(self) -> bool:
        return holds_image(self.input)

    @property
    def has_own_length(self) -> bool:
        return self.max_output_tokens is not None or super().has_own_length

    def sampling_arguments(self) -> dict[str, Any]:
        arguments = super().sampling_arguments()
        if self.max_output_tokens is not None:
            arguments["max_tokens"] = self.max_output_tokens
        return arguments

    def own_names(self) -> dict[str, str]:
        names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
        return super().own_names() | names

    def answer_form(self) -> dict[str, Any]:
        wanted = self.text.format
        if wanted and wanted.type == "json_schema":
            if wanted.json_schema is None:
                raise RequestError("text", "needs format.schema")
            return {"json": wanted.json_schema}
        if wanted and wanted.json_schema is not None:
            raise RequestError("text", 'takes a schema only with the format type "json_schema"')
        return {"json_object": True} if wanted and wanted.type == "json_object" else {}

    def choice_of_tools(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedFunction):
            return ToolChoice("required", _full_name(choice.namespace, choice.name))
        if isinstance(choice, AllowedChoice):
            names = tuple(_full_name(tool.namespace, tool.name) for tool in choice.tools)
            return ToolChoice(choice.mode, is_parallel=self.parallel_tool_calls, allowed=names)
        return ToolChoice(choice, is_parallel=self.parallel_tool_calls)

    def conversation(self) -> Conversation:
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        if self.instructions:
            items = [{"role": "system", "content": self.instructions}, *items]
        tools = [
            Tool(
                name=_full_name(namespace, function.name),
                description=function.description,
                parameters=function.parameters,
                is_strict=function.strict,
            )
            for namespace, function in self.functions
        ]
        return Conversation(
            messages=_chat_messages(items),
            tools=tools,
            reasoning_effort=self.reasoning.effort,
            thinking_budget=self.thinking_budget,
            variables=self.chat_template_kwargs,
        )


def _full_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _chat_messages(items: list[Json]) -> list[Json]:
    messages: list[Json | AssistantParts] = []
    for item in items:
        _add_item(messages, item)
    return [each.message() if isinstance(each, AssistantParts) else each for each in messages]


def _assistant(messages: list[Json | AssistantParts], is_call: bool = False) -> AssistantParts:
    """The one that an item adds to. Text with no call ends a message, unless a call follows it."""
    last = messages[-1] if messages else None
    if isinstance(last, AssistantParts) and (is_call or last.calls or not last.texts):
        return last
    messages.append(new := AssistantParts())
    return new


def _add_item(messages: list[Json | AssistantParts], item: Json) -> None:
    kind = item.get("type") or "message"
    match kind, item:
        case "message", {"role": "assistant", "content": content}:
            _assistant(messages).texts.append(_text_of(content))
        case "message", {"role": role, "content": content} if role in _ROLES:
            messages.append({"role": role, "content": _parts_of(content)})
        case "reasoning", _:
            # Another server's item may hold only encrypted content, which says nothing here.
            if thought := _text_of(item.get("content") or item.get("summary") or ""):
                _assistant(messages).thoughts.append(thought)
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(text)}:
            full_name = _full_name(item.get("namespace"), name)
            _assistant(messages, is_call=True).add_call(call_id, full_name, text)
        case "function_call_output", {"call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts_of(output)})
        case "message", _:
            raise RequestError("input", f"has a message without content, or a role in {_ROLES}")
        case "function_call", _:
            raise RequestError("input", "has a function_call without call_id, name or arguments")
        case "function_call_output", _:
            raise RequestError("input", "has a function_call_output without call_id or output")
        case _:
            raise RequestError("input", f"items of type {brief(kind)} are not supported")


def _parts_of(content: Any) -> str | list[Any]:
    if not isinstance(content, list):
        return _text_of(content)
    return [part if is_image(part) else _text_of_part(part) for part in content]


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("input", f"must hold a string or a list of parts, not {brief(content)}")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": "reasoning_text" | "summary_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind}:
            raise RequestError("input", f"can't hold this {brief(kind)} part: use text here")
    raise RequestError("input", f"has a part without a type: {brief(part)}")


def response_routes(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=ParsingAside)

    @router.post("/v1/responses")
    async def create_response(body: ResponsesRequest, http: Request) -> Response:
        return await Responses.serve(model, body, http)

    return router


class Responses(BlockEndpoint):
    def __init__(
        self, model: ServedModel, body: ResponsesRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        super().__init__(model, body, request_id, lora)
        params = self.requests[0].params
        echoed = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning"}
        echoed |= {"text", "max_output_tokens", "metadata"}
        self._header = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **body.model_dump(include=echoed, by_alias=True, exclude_none=True),
        }
        try:
            self._has_large_header = len(to_json(self._header)) > _LIGHT_HEADER
        except ValueError as error:
            raise RequestError("tools", f"are not JSON: {error}") from error
        self._namespaced = {
            _full_name(namespace, function.name): {"namespace": namespace, "name": function.name}
            for namespace, function in body.functions
            if namespace
        }
        self._num_events = 0
        self._delta_opening = ""

    def is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        has_header = outputs[0].finished or not self.has_begun
        return (has_header and self._has_large_header) or super().is_large(outputs)

    def reply(self) -> Json:
        is_cut_short = self.finish_reason == "length"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens()},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return self._response("incomplete" if is_cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": usage,
            "weight_version": self.weight_version,
        }

    def reply_started(self) -> str:
        response = self._response("in_progress")
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def block_started(self, block: Block) -> str:
        empty: Json = {"arguments": ""} if block.kind == "call" else {"content": []}
        item = self._item(block) | empty | {"status": "in_progress"}
        written = self._event("response.output_item.added", output_index=block.index, item=item)
        place = _place(block)
        if block.kind != "call":
            written += self._event("response.content_part.added", **place, part=_part(block, ""))
        # Deltas are nearly all of a stream, so what they share is written once.
        kind = f"{_EVENT_PREFIXES[block.kind]}.delta"
        shared = {"type": kind, **place, **({"logprobs": []} if block.kind == "text" else {})}
        self._delta_opening = f'event: {kind}\ndata: {to_json(shared)[:-1]},"sequence_number":'
        return written

    def block_grew(self, block: Block, text: str) -> str:
        self._num_events += 1
        return f'{self._delta_opening}{self._num_events - 1},"delta":{to_json(text)}}}\n\n'

    def block_ended(self, block: Block) -> str:
        kind, place, text = f"{_EVENT_PREFIXES[block.kind]}.done", _place(block), block.text
        item = self._item(block)
        if block.kind == "call":
            written = self._event(kind, **place, name=item["name"], arguments=text)
        else:
            logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
            written = self._event(kind, **place, text=text, **logprobs)
            written += self._event("response.content_part.done", **place, part=_part(block, text))
        return written + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def reply_ended(self) -> str:
        response = self.reply()
        return self._event(f"response.{response['status']}", response=response)

    def reply_failed(self, error: Exception) -> str:
        """OpenAI's SDK raises at an event with `error`. Other clients wait for the last one."""
        written = "" if self.has_begun else self.reply_started()
        fault = error_body(error)["error"]
        code = "invalid_prompt" if fault["code"] < 500 else "server_error"
        cause = {"code": code, "message": fault["message"]}
        written += self._event("error", **cause, param=fault["param"], error=fault)
        response = self._response("failed") | {"error": cause}
        return written + self._event("response.failed", response=response)

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._header | unknown | {"status": status, "output": []}

    def _item(self, block: Block) -> Json:
        item = {
            "id": _item_id(block),
            "status": "incomplete" if block.is_cut_short else "completed",
        }
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
            return item | call | self._namespaced.get(block.name, {"name": block.name})
        content = [_part(block, block.text)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _event(self, kind: str, **fields: Any) -> str:
        self._num_events += 1
        return named_event({"type": kind, "sequence_number": self._num_events - 1, **fields})


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
