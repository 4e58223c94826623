"""Hermes's and Qwen's calls: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

import re

from jaxserve.chat.arguments.json_calls import call_rule, read_any_call
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import EarlyCall, MarkedFormat
from jaxserve.chat.lark import GAP, Grammar
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# In a template's source, Jinja's own signs may stand between the tag and the object's first key.
_OPEN_THEN_JSON = re.compile(_OPEN + r"((\\n|\s)*\{|(\\n|\W){1,40}name)")


class Hermes(MarkedFormat):
    markers = _OPEN, _CLOSE
    opening = _OPEN

    def is_known_to(self, template: str) -> bool:
        """Other formats have the same tag, but no JSON object after it."""
        return _OPEN_THEN_JSON.search(template) is not None

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return f"{GAP} {call_rule(grammar, tools, 'arguments')} {GAP} {grammar.marker(_CLOSE)}"

    def early_call(self, grammar: Grammar, tools: Tools) -> EarlyCall:
        return EarlyCall(_OPEN, _CLOSE, self.block(grammar, tools, is_parallel=False))

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        if (yield from read_any_call(tools, reply)):
            yield from reply.reader.skip_closing(_CLOSE)
