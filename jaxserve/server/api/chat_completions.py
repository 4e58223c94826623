"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from jaxserve.chat import events
from jaxserve.chat.conversation import ToolChoice
from jaxserve.chat.messages import plain_content
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import CompletionOutput, RequestOutput
from jaxserve.server.api.logprobs import LogprobWriter
from jaxserve.server.api.openai import OpenAIEndpoint
from jaxserve.server.api.schemas import (
    MAX_TOOLS,
    ConversationFields,
    GenerationRequest,
    List,
    Schema,
    ToolSchema,
    must_be,
)
from jaxserve.server.api.turns import TurnRequest, open_turn
from jaxserve.server.encoding import Json
from jaxserve.server.middleware.body_limits import MAX_BODY_BYTES, ParsingAside
from jaxserve.server.served_model import ServedModel


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Annotated[List[ToolSchema], Field(max_length=MAX_TOOLS)]


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(GenerationRequest, ConversationFields, TurnRequest):
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ToolSchema | AllowedChoice,
        must_be('"none", "auto", "required", a named function or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_prompt(cls, body: Any) -> Any:
        if isinstance(body, dict) and body.get("prompt") and "messages" in body:
            raise RequestError("prompt", "is only for /v1/completions")
        return body

    def choice_of_tools(self) -> ToolChoice:
        if isinstance(self.tool_choice, ToolSchema):
            return ToolChoice("required", self.tool_choice.function.name)
        if isinstance(self.tool_choice, AllowedChoice):
            allowed = self.tool_choice.allowed_tools
            names = tuple(tool.function.name for tool in allowed.tools)
            return ToolChoice(allowed.mode, is_parallel=self.parallel_tool_calls, allowed=names)
        return ToolChoice(self.tool_choice, is_parallel=self.parallel_tool_calls)

    def sampling_arguments(self) -> dict[str, Any]:
        arguments = super().sampling_arguments()
        if self.logprobs:
            arguments["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return arguments

    def own_names(self) -> dict[str, str]:
        return super().own_names() | {"prompt": "messages", "logprobs": "top_logprobs"}


def chat_routes(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=ParsingAside)

    @router.post("/v1/chat/completions")
    async def chat(body: ChatRequest, http: Request) -> Response:
        return await ChatCompletions.serve(model, body, http)

    return router


class ChatCompletions(OpenAIEndpoint):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatRequest

    def __init__(
        self, model: ServedModel, body: ChatRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        super().__init__(model, body, request_id, lora)
        turn, request = open_turn(model, body, request_id, lora)
        self.requests = [request]
        self._parsers = [turn.parser() for _ in range(request.params.n)]
        last = body.messages[-1]
        self._role = "assistant" if body.adds_turn else last["role"]
        self._echo = plain_content(last) if body.echo and last["role"] == self._role else ""
        if len(self._echo) * request.params.n > MAX_BODY_BYTES:
            raise RequestError("echo", f"would repeat over {MAX_BODY_BYTES} characters")
        self._logprobs = LogprobWriter(
            model.inputs.tokenizer, body.top_logprobs, body.return_tokens_as_token_ids
        )
        self._has_begun = False

    def reply_fields(self, outputs: Sequence[RequestOutput]) -> Json:
        [output] = outputs
        choices = [self._choice(completion, "message") for completion in output.outputs]
        for message in (choice["message"] for choice in choices):
            message["role"] = self._role
            if self._echo:
                message["content"] = self._echo + (message["content"] or "")
        return {"choices": choices, **self._about_prompt(output)}

    def chunk_fields(self, index: int, output: RequestOutput) -> Iterator[Json]:
        # Sent any sooner, the role would pass for the first token in a benchmark.
        if not self._has_begun:
            self._has_begun = True
            delta = {"role": self._role, "content": self._echo}
            for nth in range(len(self._parsers)):
                choice = {"index": nth, "delta": delta, "logprobs": None, "finish_reason": None}
                yield {"choices": [choice], **(self._about_prompt(output) if nth == 0 else {})}
        for completion in output.outputs:
            yield {"choices": [self._choice(completion, "delta")]}

    def _choice(self, completion: CompletionOutput, key: str) -> Json:
        parser = self._parsers[completion.index]
        message, reason = self._message(parser.feed(completion.text, completion.finish_reason))
        choice: Json = {
            "index": completion.index,
            key: message,
            "logprobs": None,
            "finish_reason": reason,
            "stop_reason": completion.stop_reason,
        }
        if completion.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(completion.logprobs)
        if self.body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        return choice

    def _message(self, new: list[events.Event]) -> tuple[Json, str | None]:
        """The fields that the events add to an assistant's message, and its finish reason."""
        content = reasoning = ""
        calls: dict[int, Json] = {}
        finish_reason = None
        for event in new:
            match event:
                case events.Text():
                    content += event.text
                case events.Reasoning():
                    reasoning += event.text
                case events.CallStart():
                    function = {"arguments": "", "name": event.name}
                    calls[event.index] = {"function": function, "id": event.id, "type": "function"}
                case events.CallArguments():
                    call = calls.setdefault(event.index, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += event.text
                case events.End():
                    finish_reason = self._finish_reason(event)
        message: Json = {"content": content or (None if calls or reasoning else "")}
        if reasoning and self.body.include_reasoning:
            message["reasoning"] = reasoning
        if calls and self.is_streamed:
            message["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        elif calls:
            message["tool_calls"] = list(calls.values())
        return message, finish_reason

    def _finish_reason(self, end: events.End) -> str:
        is_named = isinstance(self.body.tool_choice, ToolSchema)  # OpenAI then says "stop".
        if end.has_calls and end.finish_reason == "stop" and not is_named:
            return "tool_calls"
        return end.finish_reason

    def _about_prompt(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if (num_top := self.body.prompt_logprobs) is not None:
            positions = output.prompt_logprobs or []
            fields["prompt_logprobs"] = self._logprobs.for_prompt(positions, num_top)
        return fields
