"""Llama 3's calls: bare JSON objects that open the answer, perhaps after a tag."""

from jaxserve.chat.arguments.json_calls import after_name, call_rule, quoted_name, read_call
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import ToolFormat
from jaxserve.chat.lark import ANY_TEXT, Grammar, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_TAG, _KEY = "<|python_tag|>", "parameters"
_BEFORE_NAME = r'/\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'


class Llama3Json(ToolFormat):
    def is_known_to(self, template: str) -> bool:
        return "ipython" in template and '"parameters": ' in template

    def read(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        """Only a tool's name tells a call from other JSON."""
        reader, start = reply.reader, reply.reader.mark()
        yield from reader.take_each(_TAG)
        while (yield from read_call(tools, reply)):
            start = reader.mark()
            yield from reader.take_run(" \t\r\n;,")
        if reader.text or not reply.num_calls:
            reader.rewind(start)

    def calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return f"{call_rule(grammar, tools, _KEY)} {_more(grammar, tools, is_parallel)}"

    def calls_beside_json(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return f"{grammar.marker(_TAG)} {self.calls(grammar, tools, is_parallel)}"

    def text_or_calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        first = one_of(
            f"{grammar.lazy(f'{_BEFORE_NAME} {quoted_name(name)}')} {after_name(grammar, p, _KEY)}"
            for name, p in tools.items()
        )
        tagged = f"{grammar.opened_by(_TAG)} {self.calls(grammar, tools, is_parallel)}"
        return one_of([f'{first} "}}" {_more(grammar, tools, is_parallel)}', tagged, ANY_TEXT])


def _more(grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
    return rf"(/[;\n] ?/ {call_rule(grammar, tools, _KEY)})*" if is_parallel else ""
