"""Hermes's and Qwen's calls: JSON objects between tags, anywhere in the text."""

from collections.abc import Collection

from jaxserve.chat.formats.base import ToolFormat, ToolSchemas
from jaxserve.chat.formats.json_calls import call_rules, parse_call
from jaxserve.chat.formats.think_tags import ThinkTags
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting
from jaxserve.text.tokenizer import Tokenizer

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    markers = _OPEN, _CLOSE
    opening = _OPEN

    def read(self, names: Collection[str], reply: ReplyParser) -> Waiting[None]:
        """The tags leave no doubt, so any name will do."""
        reader = reply.reader
        while (yield from reader.pass_until([_OPEN], reply.add_text)):
            space = yield from reader.take_run()
            source = yield from reader.take_object()
            if call := parse_call(source):
                reply.add_call(*call)
                yield from reader.take_run()
                yield from reader.take(_CLOSE)
                yield from reader.take_run()
            else:
                reply.add_text(_OPEN + space + source)

    def calls_or_text_grammar(self, tools: ToolSchemas, tokenizer: Tokenizer) -> str:
        opening, closing = map(tokenizer.grammar_symbol, self.markers)
        lead = "lead" if opening.startswith("<[") else "lead[lazy]"
        # No text matches a special token, so those of a thought must be named.
        others = map(tokenizer.grammar_symbol, ThinkTags.markers)
        special = "".join(f" | TEXT {symbol}" for symbol in others if symbol.startswith("<["))
        rules = [
            rf'start: (lead "\n"? call "\n"? {closing}{special})* TEXT',
            f"{lead}: TEXT {opening}",
            "TEXT: /(?s:.*)/",
        ]
        return "\n".join([*rules, *call_rules(tools, "arguments")])

    def calls_rules(self, tools: ToolSchemas, tokenizer: Tokenizer) -> list[str]:
        opening, closing = map(tokenizer.grammar_symbol, self.markers)
        calls = rf'calls: ({opening} "\n"? call "\n"? {closing} "\n"?)+'
        return [calls, *call_rules(tools, "arguments")]
