"""Llama 3's calls: bare JSON objects that open the answer, perhaps after a tag."""

from collections.abc import Collection

from jaxserve.chat.formats.base import ToolFormat, ToolSchemas
from jaxserve.chat.formats.json_calls import call_rules, read_bare_calls
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting
from jaxserve.text.tokenizer import Tokenizer

_TAG = "<|python_tag|>"


class Llama3Json(ToolFormat):
    def read(self, names: Collection[str], reply: ReplyParser) -> Waiting[None]:
        yield from read_bare_calls(names, reply, _TAG)

    def calls_or_text_grammar(self, tools: ToolSchemas, tokenizer: Tokenizer) -> str:
        """The text may open with neither the tag nor the start of a call."""
        tag = tokenizer.grammar_symbol(_TAG)
        names = "|".join("".join(rf"\x{{{ord(letter):x}}}" for letter in name) for name in tools)
        untagged = "" if tag.startswith("<[") else f" & ~({tag} /(?s:.*)/)"
        rules = [
            rf"start: {tag}? call (/[;\n] ?/ call)* | TEXT",
            rf'TEXT: /(?s:.+)/ & ~/\s*\{{\s*"name"\s*:\s*"({names})"(?s:.*)/{untagged}',
        ]
        return "\n".join([*rules, *call_rules(tools, "parameters")])

    def calls_rules(self, tools: ToolSchemas, tokenizer: Tokenizer) -> list[str]:
        calls = rf"calls: {tokenizer.grammar_symbol(_TAG)} call (/[;\n] ?/ call)*"
        return [calls, *call_rules(tools, "parameters")]
