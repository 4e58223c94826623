"""Hermes's and Qwen's calls: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from jaxserve.chat.arguments.json_calls import call_rule, read_any_call
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import EarlyCall, MarkedFormat
from jaxserve.chat.lark import GAP, Grammar
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(MarkedFormat):
    markers = _OPEN, _CLOSE
    opening = _OPEN

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return f"{GAP} {call_rule(grammar, tools, 'arguments')} {GAP} {grammar.marker(_CLOSE)}"

    def early_call(self, grammar: Grammar, tools: Tools) -> EarlyCall:
        return EarlyCall(_OPEN, _CLOSE, self.block(grammar, tools, is_parallel=False))

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        if (yield from read_any_call(tools, reply)):
            yield from reply.reader.take_each(_CLOSE)
