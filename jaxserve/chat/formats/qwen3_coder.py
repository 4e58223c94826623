"""The calls of Qwen3-Coder, Qwen3.5 and Nemotron 3, with each tag and value on its own line.

`<tool_call> <function=name> <parameter=key> value </parameter> </function> </tool_call>`
"""

from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.arguments.tagged import Tagged
from jaxserve.chat.formats.base import EarlyCall, MarkedFormat
from jaxserve.chat.lark import GAP, Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_CLOSE = "<function=", "</function>"
_ARGUMENTS = Tagged(key_open="<parameter=", key_close=">", value_close="</parameter>", padding="\n")


class Qwen3Coder(MarkedFormat):
    markers = _OPEN, _CLOSE
    opening = _OPEN

    def is_known_to(self, template: str) -> bool:
        return all(tag in template for tag in (_OPEN, _FUNCTION, _ARGUMENTS.key_open))

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        call = one_of(
            f"{literal(name + '>')} {_ARGUMENTS.rule(grammar, parameters, _FUNCTION_CLOSE)}"
            for name, parameters in tools.items()
        )
        return f"{GAP} {literal(_FUNCTION)} {call} {GAP} {grammar.marker(_CLOSE)}"

    def early_call(self, grammar: Grammar, tools: Tools) -> EarlyCall:
        return EarlyCall(_OPEN, _CLOSE, self.block(grammar, tools, is_parallel=False))

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        reader = reply.reader
        if not (yield from reader.take_each(_FUNCTION)):
            return
        if opening := (yield from reader.take_any([name + ">" for name in tools])):
            name = opening.removesuffix(">")
            yield from reply.read_call(name, _ARGUMENTS.read(tools[name], reply, _FUNCTION_CLOSE))
            yield from reader.skip_closing(_CLOSE)
