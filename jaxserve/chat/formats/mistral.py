"""Mistral's calls.

Newer models write `[TOOL_CALLS]name[ARGS]{...}` for each, some with `[CALL_ID]id` after the name.
Older ones write `[TOOL_CALLS][{"name": ..., "arguments": ..., "id": ...}, ...]`.
"""

from jaxserve.chat.arguments.json_calls import (
    arguments_rule,
    call_rule,
    read_any_call,
    read_arguments,
)
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import MarkedFormat
from jaxserve.chat.lark import Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(MarkedFormat):
    markers = _OPEN, _ID, _ARGUMENTS
    opening = _OPEN

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        if grammar.tokenizer.ids_of([_ARGUMENTS]):
            middle = f"({grammar.marker(_ID)} /[a-zA-Z0-9]{{1,32}}/)? {grammar.marker(_ARGUMENTS)}"
            return one_of(
                f"{literal(name)} {middle} {arguments_rule(grammar, parameters)}"
                for name, parameters in tools.items()
            )
        call = call_rule(grammar, tools, "arguments", r'/(, ?"id": ?"[a-zA-Z0-9]{1,32}")?\}/')
        more = f"(/, ?/ {call})*" if is_parallel else ""
        return rf'/ ?\[/ {call} {more} "]"'

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        reader = reply.reader
        if (yield from reader.take_each("[")):
            while (yield from read_any_call(tools, reply)) and (yield from reader.take_each(",")):
                pass
            yield from reader.take("]")
        elif name := (yield from reader.take_name(tools, [_ID, _ARGUMENTS])):
            yield from reader.pass_until([_ARGUMENTS], lambda its_own_id: None)
            yield from reader.take_run()
            yield from read_arguments(name, reply)
