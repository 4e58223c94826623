"""Arguments between tags. A string is written raw, so only the schema tells "1" from 1."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxserve.chat.arguments.literals import NUMBER, WORDS, Keys, escaped, none_of, words_for
from jaxserve.chat.arguments.python_calls import PYTHON
from jaxserve.chat.arguments.schema import NUMBER_LIMITS, Case, Parameters, is_of_kind, kind_of
from jaxserve.chat.lark import ANY_TEXT, GAP, Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting

_BRACKETS = {"array": "[", "object": "{"}
_NUMBER_OPENINGS = "-0123456789"
_SCALARS = {
    "null": words_for(None),
    "boolean": words_for(True, False),
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": f"/{NUMBER}/",
}


@dataclass(frozen=True, kw_only=True)
class Tagged(Keys):
    key_open: str
    key_close: str
    value_open: str = ""
    value_close: str
    padding: str = ""
    """Written on each side of a value, and no part of it."""

    def rule(self, grammar: Grammar, parameters: Parameters, closing: str) -> str:
        """All the arguments of a call, and the marker that closes them."""
        value, ending = partial(self._value, grammar, parameters), grammar.marker(closing)
        choices = (
            f"{GAP} {self.members(grammar, case, value, GAP)} {GAP} {ending}"
            for case in parameters.cases(parameters.root)
        )
        return grammar.rule(" | ".join(choices))

    def key(self, grammar: Grammar, name: str) -> str:
        return self._around_key(grammar, literal(name))

    def other_key(self, grammar: Grammar, known: Collection[str]) -> str:
        return self._around_key(grammar, none_of(grammar, r'/[^<>"\n]+/', known))

    def _around_key(self, grammar: Grammar, name: str) -> str:
        parts = [grammar.marker(self.key_open), name, grammar.marker(self.key_close)]
        if self.value_open:
            parts += GAP, grammar.marker(self.value_open)
        if self.padding:
            parts.append(literal(self.padding))
        return " ".join(parts)

    def _value(self, grammar: Grammar, parameters: Parameters, schema: Any) -> str:
        """With its closing tag."""
        kinds = parameters.kinds_of(schema)
        closing = f"{GAP} {grammar.marker(self.value_close)}"
        if kinds is not None and "string" not in kinds:
            choices = [grammar.rule(parameters.json_rule(schema))]
            words = (word for word in WORDS if word.istitle() and kind_of(WORDS[word]) in kinds)
            if '"enum"' not in json.dumps(schema) and '"const"' not in json.dumps(schema):
                choices += map(literal, words)  # Some templates write these as Python does.
            return f"{one_of(choices)} {closing}"

        cases = parameters.cases(schema)
        if kinds is None:
            return grammar.until(self.value_close)
        nested = [case for case in cases if case.get("type") in _BRACKETS]
        bodies = [_raw_body(parameters, case) for case in cases if case not in nested]
        if ANY_TEXT in bodies and not nested:
            return grammar.until(self.value_close)
        body = one_of(bodies)
        if brackets := [literal(sign) for kind, sign in _BRACKETS.items() if kind in kinds]:
            body = f"({body} & ~({one_of(brackets)} {ANY_TEXT}))"
        padding = literal(self.padding) if self.padding else ""
        choices = [grammar.until(self.value_close, f"{body} {padding}")]
        if nested:
            rule = grammar.rule(parameters.json_rule({"anyOf": nested}))
            choices.append(f"{rule} {closing}")
        return one_of(choices)

    def read(self, parameters: Parameters, reply: ReplyParser, closing: str) -> Waiting[bool]:
        """Streams the arguments as JSON, and returns whether they were whole."""
        reader, emit = reply.reader, reply.add_arguments
        emit("{")
        separator = ""
        while (yield from reader.take_each(self.key_open)):
            name = yield from reader.take_name(parameters.kinds, [self.key_close])
            tags = filter(None, (self.key_close, self.value_open))
            if name is None or not (yield from reader.take_each(*tags)):
                return False
            yield from reader.take(self.padding)
            emit(f'{separator}"{escaped(name)}": ')
            kinds = parameters.kinds.get(name, parameters.kinds_of_others)
            if not (yield from self._read_value(kinds, reply)):
                return False
            separator = ", "
        if not (yield from reader.take(closing)):
            return False
        emit("}")
        return True

    def _read_value(self, kinds: set[str] | None, reply: ReplyParser) -> Waiting[bool]:
        reader, emit = reply.reader, reply.add_arguments
        endings = [self.padding + self.value_close, self.value_close]
        first = yield from reader.peek()
        if not first:
            return False
        if kinds and ("string" not in kinds or first in map(_BRACKETS.get, kinds)):
            is_whole = yield from PYTHON.pass_value(reader, emit)
            return is_whole and (yield from reader.take_each(self.value_close))

        start = reader.mark()
        may_be_json = first in _NUMBER_OPENINGS + "[{" or (yield from reader.take_any(WORDS))
        reader.rewind(start)
        if may_be_json and kinds != {"string"}:  # Only the whole of it can tell.
            pieces: list[str] = []
            if not (yield from reader.pass_until(endings, pieces.append)):
                return False
            emit(_as_json("".join(pieces), kinds))
            return True
        emit('"')
        if not (yield from reader.pass_until(endings, lambda text: emit(escaped(text)))):
            return False
        emit('"')
        return True


def _raw_body(parameters: Parameters, case: Case) -> str:
    """For a string, or for a scalar that may stand in a string's place."""
    if "enum" in case:
        return one_of(literal(v if isinstance(v, str) else json.dumps(v)) for v in case["enum"])
    if case["type"] == "string":
        return parameters.string_body(case)
    if case["type"] not in _SCALARS:
        raise ValueError(f"there is no type {case['type']!r}")
    for keyword in sorted(case.keys() & NUMBER_LIMITS):
        parameters.leave_out(f"{keyword} beside a string")
    return _SCALARS[case["type"]]


def _as_json(text: str, kinds: set[str] | None) -> str:
    with suppress(ValueError, RecursionError):
        value = WORDS[text] if text in WORDS else json.loads(text)
        if kinds is None or any(is_of_kind(value, kind) for kind in kinds):
            return json.dumps(value, allow_nan=False)
    return f'"{escaped(text)}"'
