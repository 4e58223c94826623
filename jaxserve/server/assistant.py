"""One sample's text as an assistant's message, whole or in deltas."""

import secrets
import string

from jaxserve.requests.outputs import CompletionOutput
from jaxserve.server.encoding import Json
from jaxserve.server.schemas import ChatRequest
from jaxserve.server.tools import ToolUse
from jaxserve.text.messages import CALL_ID_LENGTH
from jaxserve.text.reasoning import Thinking
from jaxserve.text.reply import CallPiece, ReplyParser, read_plain


class AssistantMessage:
    def __init__(self, request: ChatRequest, thinking: Thinking, tools: ToolUse | None) -> None:
        self._request, self._tools = request, tools
        opening = tools.opening if tools else None
        self._parser = ReplyParser(thinking, tools.read_answer if tools else read_plain, opening)

    def add(self, sample: CompletionOutput) -> tuple[Json, str | None]:
        """The fields that the sample's new text adds, and its finish reason."""
        parts = self._parser.feed(sample.text, is_last=sample.finish_reason is not None)
        calls = [c for c in parts.calls if c.index == 0 or self._request.parallel_tool_calls]
        fields: Json = {"content": parts.content or (None if calls or parts.reasoning else "")}
        if parts.reasoning and self._request.include_reasoning:
            fields["reasoning"] = parts.reasoning
        if calls:
            fields["tool_calls"] = list(map(self._call, calls))
        if self._tools and self._parser.num_calls and sample.finish_reason == "stop":
            return fields, self._tools.finish_reason
        return fields, sample.finish_reason

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name is not None:
            call |= {"id": _call_id(), "type": "function"}
            call["function"]["name"] = piece.name
        return {"index": piece.index, **call} if self._request.stream else call


def _call_id() -> str:
    letters = string.ascii_letters + string.digits
    return "".join(secrets.choice(letters) for _ in range(CALL_ID_LENGTH))
