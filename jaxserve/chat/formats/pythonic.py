"""Calls as a bare Python list that opens the answer: `[f(a="x"), g()]`."""

from jaxserve.chat.arguments.python_calls import list_rule, read_list
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import ToolFormat
from jaxserve.chat.lark import ANY_TEXT, Grammar, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting


class Pythonic(ToolFormat):
    def is_known_to(self, template: str) -> bool:
        return "[func_name1(" in template  # The example in Meta's instructions to the model.

    def read(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        """Only a tool's name tells a call from other text in brackets."""
        start = reply.reader.mark()
        yield from read_list(tools, reply)
        if not reply.num_calls:
            reply.reader.rewind(start)

    def calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return list_rule(grammar, tools, is_parallel)

    def text_or_calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        return one_of([list_rule(grammar, tools, is_parallel, opening=r"/\s*\[\s*/"), ANY_TEXT])
