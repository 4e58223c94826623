"""Gemma 4's calls and thoughts.

A call is `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`: keys are bare,
and a string has no escapes.
"""

import re
from collections.abc import Collection

from jaxserve.chat.arguments.literals import Emit, Notation, ValueRules, escaped, none_of
from jaxserve.chat.arguments.schema import Case, Parameters, Tools
from jaxserve.chat.formats.base import MarkedFormat
from jaxserve.chat.formats.think_tags import ThinkTags
from jaxserve.chat.lark import GAP, Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Reader, Waiting

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_BARE_KEY = r"[^\s,:(){}\[\]<]+( [^\s,:(){}\[\]<]+)*"

GEMMA4_THOUGHT = ThinkTags("<|channel>", "<channel|>", label="thought\n")


class _Values(Notation):
    quotes = (_QUOTE,)

    def key(self, grammar: Grammar, name: str) -> str:
        is_bare = re.fullmatch(_BARE_KEY, name)
        return f'{literal(name) if is_bare else self.constant_string(grammar, name)} ":" {GAP}'

    def other_key(self, grammar: Grammar, known: Collection[str]) -> str:
        return f'{none_of(grammar, f"/{_BARE_KEY}/", known)} ":" {GAP}'

    def string(self, grammar: Grammar, parameters: Parameters, case: Case) -> str:
        return f"{grammar.marker(_QUOTE)} {grammar.until(_QUOTE, parameters.string_body(case))}"

    def constant_string(self, grammar: Grammar, text: str) -> str:
        return f"{grammar.marker(_QUOTE)} {literal(text)} {grammar.marker(_QUOTE)}"

    def pass_string(self, reader: Reader, quote: str, emit: Emit) -> Waiting[bool]:
        return bool((yield from reader.pass_until([quote], lambda text: emit(escaped(text)))))


_VALUES = _Values()


class Gemma4(MarkedFormat):
    markers = _OPEN, _CLOSE, _QUOTE
    opening = _OPEN

    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        call = one_of(
            f"{literal(name)} {ValueRules(_VALUES, grammar, parameters).value(parameters.root)}"
            for name, parameters in tools.items()
        )
        return f'"call:" {call} {grammar.marker(_CLOSE)}'

    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        reader = reply.reader
        if (yield from reader.take("call:")) and (
            name := (yield from reader.take_name(tools, "{"))
        ):
            yield from reply.read_call(name, _VALUES.pass_value(reader, reply.add_arguments))
            yield from reader.skip_closing(_CLOSE)
