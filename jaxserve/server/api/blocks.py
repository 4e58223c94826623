"""The frame of the Responses and Messages APIs, whose one reply is a list of blocks."""

import uuid
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from fastapi import Request, Response

from jaxserve.chat.events import CallArguments, CallStart, End, Event, Reasoning, Text
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.api.turns import TurnRequest, open_turn
from jaxserve.server.api.unsupported import Refused
from jaxserve.server.encoding import Json
from jaxserve.server.endpoint import Endpoint, request_id_of, respond
from jaxserve.server.errors import GenerationError
from jaxserve.server.served_model import ServedModel

_CHAT = "/v1/chat/completions"
CHAT_ONLY = {
    "n": Refused(_CHAT, neutral=(1,)),
    "prompt_logprobs": Refused(_CHAT, neutral=()),
    "add_generation_prompt": Refused(_CHAT, neutral=(True,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "return_token_ids"), Refused(_CHAT)),
    **dict.fromkeys(("continue_final_message", "documents", "echo"), Refused(_CHAT)),
}
"""Options of chat completions that these formats have no place for."""

_LIGHT_TOKENS = 1000  # About as many as take 2 ms to count again and to write.
Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    """A run of reasoning, a run of text, or one call with its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class AssistantParts:
    """The blocks of an earlier reply, as a client sends them back. A template reads one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": call_id, "type": "function", "function": function})

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "\n".join(self.texts)}
        if any(self.thoughts):
            message["reasoning"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class BlockEndpoint(Endpoint):
    """Gathers a turn's events into `blocks`. A subclass spells them, and a stream's steps."""

    def __init__(
        self, model: ServedModel, body: TurnRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        turn, request = open_turn(model, body, request_id, lora)
        self.requests, self.is_streamed = [request], body.stream
        self.model_name = lora.lora_name if lora else model.name
        self.blocks: list[Block] = []
        self.has_begun = False
        self.prompt_tokens = len(request.prompt_token_ids)
        self.cached_tokens = self.output_tokens = self.weight_version = 0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._parser, self._tokenizer = turn.parser(), model.inputs.require_tokenizer("messages")

    @classmethod
    async def serve(cls, model: ServedModel, body: TurnRequest, http: Request) -> Response:
        make = partial(cls, model, body, request_id_of(http, body.request_id))
        return await respond(
            model, http, body.model, make, body.may_need_a_grammar, body.has_images
        )

    @abstractmethod
    def reply(self) -> Json:
        """The finished reply."""

    @abstractmethod
    def reply_started(self) -> str:
        """This and the methods below give server-sent events."""

    @abstractmethod
    def block_started(self, block: Block) -> str: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def block_ended(self, block: Block) -> str: ...

    @abstractmethod
    def reply_ended(self) -> str: ...

    @abstractmethod
    def reply_failed(self, error: Exception) -> str: ...

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        [output] = outputs
        for event in self._read(output):
            self._add(event)
        return self.reply()

    def events(self, index: int, output: RequestOutput) -> str:
        new, written = self._read(output), ""
        # Sent any sooner, the start would pass for the first token in a benchmark.
        if not self.has_begun:
            self.has_begun, written = True, self.reply_started()
        for event in new:
            last = self.blocks[-1] if self.blocks else None
            block = self._add(event)
            if last and block is not last:
                written += self.block_ended(last)
            if block is None:
                return written + self.reply_ended()
            if block is not last:
                written += self.block_started(block)
            if block.pieces:
                written += self.block_grew(block, block.pieces[-1])
        return written

    def last_events(self, error: Exception | None) -> str:
        return self.reply_failed(error) if error else ""

    def is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        """The end goes over the whole reply again."""
        [output] = outputs
        earlier = self.output_tokens if output.finished else 0
        return earlier + len(output.outputs[0].token_ids) > _LIGHT_TOKENS

    def reasoning_tokens(self) -> int:
        """Events are of text and not of tokens, so the thought is tokenised again."""
        thought = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        if not thought:
            return 0
        return min(len(self._tokenizer.encode(thought, False)), self.output_tokens)

    def _read(self, output: RequestOutput) -> list[Event]:
        [completion] = output.outputs
        if completion.finish_reason == "abort":  # Neither format has a reason that says so.
            raise GenerationError("the server aborted the request: send it again")
        self.output_tokens += len(completion.token_ids)
        self.cached_tokens, self.weight_version = output.num_cached_tokens, output.weight_version
        self.stop_reason = completion.stop_reason
        return self._parser.feed(completion.text, completion.finish_reason)

    def _add(self, event: Event) -> Block | None:
        """The block that the event belongs to. The end belongs to none."""
        blocks = self.blocks
        match event:
            case Text() | Reasoning():
                kind: Kind = "text" if isinstance(event, Text) else "reasoning"
                if not blocks or blocks[-1].kind != kind:
                    blocks.append(Block(kind, len(blocks)))
                blocks[-1].pieces.append(event.text)
            case CallStart():
                blocks.append(Block("call", len(blocks), call_id=event.id, name=event.name))
            case CallArguments():
                blocks[-1].pieces.append(event.text)
            case End():
                self.finish_reason = event.finish_reason
                if blocks:
                    blocks[-1].is_cut_short = event.finish_reason == "length"
                return None
        return blocks[-1]
