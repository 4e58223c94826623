"""LFM2's calls: `<|tool_call_start|>[f(a="x"), g()]<|tool_call_end|>`."""

from jaxserve.chat.arguments.python_calls import list_rule, read_list
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import MarkedFormat
from jaxserve.chat.lark import Grammar
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"


class Lfm2(MarkedFormat):
    markers = _OPEN, _CLOSE
    opening = _OPEN

    def is_known_to(self, template: str) -> bool:
        """The first templates list the tools, but have no place for calls."""
        return _OPEN in template or "List of tools: " in template

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return f"{list_rule(grammar, tools, is_parallel)} {grammar.marker(_CLOSE)}"

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        yield from read_list(tools, reply)
        yield from reply.reader.skip_closing(_CLOSE)
