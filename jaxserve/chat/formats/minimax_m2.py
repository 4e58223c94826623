"""MiniMax-M2's calls, any number of which share one pair of outer tags.

`<minimax:tool_call> <invoke name="f"> <parameter name="key">value</parameter> </invoke> ...`
"""

from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.arguments.tagged import Tagged
from jaxserve.chat.formats.base import EarlyCall, MarkedFormat, Thinking
from jaxserve.chat.formats.think_tags import ThinkTags
from jaxserve.chat.lark import GAP, Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_INVOKE, _NAME_CLOSE, _INVOKE_CLOSE = '<invoke name="', '">', "</invoke>"
_ARGUMENTS = Tagged(key_open='<parameter name="', key_close=_NAME_CLOSE, value_close="</parameter>")


class MinimaxM2(MarkedFormat):
    markers = _OPEN, _CLOSE
    opening = _OPEN

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        call = one_of(
            f"{literal(name + _NAME_CLOSE)} {_ARGUMENTS.rule(grammar, parameters, _INVOKE_CLOSE)}"
            for name, parameters in tools.items()
        )
        calls = f"({literal(_INVOKE)} {call} {GAP})" + "+" * is_parallel
        return f"{GAP} {calls} {grammar.marker(_CLOSE)}"

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        reader = reply.reader
        while (yield from reader.take_each(_INVOKE)):
            opening = yield from reader.take_any([name + _NAME_CLOSE for name in tools])
            if not opening:
                return
            name = opening.removesuffix(_NAME_CLOSE)
            yield from reply.read_call(name, _ARGUMENTS.read(tools[name], reply, _INVOKE_CLOSE))
        yield from reader.skip_closing(_CLOSE)


class ThinkInContent(ThinkTags):
    """The thought stays in the content with its tags, for clients that send back nothing else."""

    def read(
        self, thinking: Thinking, early_call: EarlyCall | None, reply: ReplyParser
    ) -> Waiting[None]:
        if thinking is Thinking.BEGUN or (yield from reply.reader.take(self.opening)):
            reply.add_text(self.opening)
            reply.add_text((yield from reply.reader.pass_until([self.closing], reply.add_text)))
