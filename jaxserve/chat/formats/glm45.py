"""GLM's calls: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

GLM-4.5 and 4.6 put line breaks between the tags, and later models don't.
"""

from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.arguments.tagged import Tagged
from jaxserve.chat.formats.base import MarkedFormat
from jaxserve.chat.lark import Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _KEY_CLOSE = "<arg_key>", "</arg_key>"
_VALUE, _VALUE_CLOSE = "<arg_value>", "</arg_value>"
_ARGUMENTS = Tagged(
    key_open=_KEY, key_close=_KEY_CLOSE, value_open=_VALUE, value_close=_VALUE_CLOSE
)


class Glm45(MarkedFormat):
    markers = _OPEN, _CLOSE, _KEY, _KEY_CLOSE, _VALUE, _VALUE_CLOSE
    opening = _OPEN

    def is_known_to(self, template: str) -> bool:
        return _OPEN in template and _KEY in template

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return one_of(
            f"{literal(name)} {_ARGUMENTS.rule(grammar, parameters, _CLOSE)}"
            for name, parameters in tools.items()
        )

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        name = yield from reply.reader.take_name(tools, [*" \t\r\n", _KEY, _CLOSE])
        if name is not None and name in tools:
            yield from reply.read_call(name, _ARGUMENTS.read(tools[name], reply, _CLOSE))
