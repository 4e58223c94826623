"""Calls as a Python list: `[f(a="x", b=[1, True]), g()]`."""

import json
import sys
from collections.abc import Collection

from jaxserve.chat.arguments.literals import (
    COMMA,
    Emit,
    Keys,
    Notation,
    ValueRules,
    escaped,
    none_of,
)
from jaxserve.chat.arguments.schema import Case, Parameters, Tools, repetition
from jaxserve.chat.lark import ANY_TEXT, GAP, Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Reader, Waiting

_ESCAPES = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_NUM_DIGITS = {"x": 2, "u": 4, "U": 8}


class _Python(Notation):
    """JSON is read as a case of it."""

    quotes = '"', "'"

    def key(self, grammar: Grammar, name: str) -> str:
        return f'{self.constant_string(grammar, name)} ":" {GAP}'

    def other_key(self, grammar: Grammar, known: Collection[str]) -> str:
        spellings = [quote + name + quote for name in known for quote in self.quotes]
        name = none_of(grammar, r"""/"[^"\\]*"|'[^'\\]*'/""", spellings)
        return f'{name} ":" {GAP}'

    def string(self, grammar: Grammar, parameters: Parameters, case: Case) -> str:
        body, length = parameters.string_body(case), repetition(case, "minLength", "maxLength")
        choices = []
        for quote in self.quotes:
            if body == ANY_TEXT:
                inside = rf"/([^{quote}\\]|\\(?s:.))*/"
            elif (
                "pattern" in case or "format" in case
            ):  # It would see an escape, and not what that stands for.
                inside = rf"({body} & /[^{quote}\\]*/)"
            else:
                inside = rf"""/([^{quote}\\]|\\[nrt\\'"]){length}/"""
            choices.append(f"{literal(quote)} {inside} {literal(quote)}")
        return grammar.terminal(" | ".join(choices))

    def constant_string(self, grammar: Grammar, text: str) -> str:
        return one_of(map(literal, (json.dumps(text, ensure_ascii=False), repr(text))))

    def pass_string(self, reader: Reader, quote: str, emit: Emit) -> Waiting[bool]:
        while True:
            ending = yield from reader.pass_until([quote, "\\"], lambda text: emit(escaped(text)))
            if ending != "\\":
                return ending == quote
            emit((yield from _read_escape(reader)))


def _read_escape(reader: Reader) -> Waiting[str]:
    """From after its backslash, as JSON writes it. As in Python, an unknown one is only text."""
    if letter := (yield from reader.take_any(_ESCAPES)):
        return escaped(_ESCAPES[letter])
    start = reader.mark()
    if letter := (yield from reader.take_any(_NUM_DIGITS)):
        digits = ""
        for _ in range(_NUM_DIGITS[letter]):
            digits += yield from reader.take_any("0123456789abcdefABCDEF")
        if len(digits) == _NUM_DIGITS[letter] and int(digits, 16) <= sys.maxunicode:
            return json.dumps(chr(int(digits, 16)))[1:-1]  # Half of a pair stays an escape.
    reader.rewind(start)
    return escaped("\\") if reader.text else ""


class _Keywords(Keys):
    def key(self, grammar: Grammar, name: str) -> str:
        return f'{literal(name)} "="'

    def other_key(self, grammar: Grammar, known: Collection[str]) -> str:
        return none_of(grammar, "/[A-Za-z_][A-Za-z0-9_-]*/", known) + ' "="'


PYTHON = _Python()


def arguments_rule(grammar: Grammar, parameters: Parameters) -> str:
    """What follows a call's opening parenthesis."""
    value = ValueRules(PYTHON, grammar, parameters).value
    cases = parameters.cases(parameters.root)
    choices = (f'{GAP} {_Keywords().members(grammar, c, value, COMMA)} {GAP} ")"' for c in cases)
    return grammar.rule(" | ".join(choices))


def list_rule(grammar: Grammar, tools: Tools, is_parallel: bool, opening: str = "") -> str:
    """With an `opening`, the list may begin where text may, and a tool's name decides."""
    rests = {literal(name + "("): arguments_rule(grammar, each) for name, each in tools.items()}
    call = grammar.rule(" | ".join(f"{name} {rest}" for name, rest in rests.items()))
    first = f'"[" {call}'
    if opening:
        first = one_of(f"{grammar.lazy(f'{opening} {name}')} {rests[name]}" for name in rests)
    more = f"({COMMA} {call})*" if is_parallel else ""
    return f'{first} {more} "]"'


def read_list(tools: Tools, reply: ReplyParser) -> Waiting[None]:
    """It ends at the first name that is not a tool's."""
    reader = reply.reader
    separator = "["
    while (yield from reader.take_each(separator)):
        yield from reader.take_run()
        opening = yield from reader.take_any([name + "(" for name in tools])
        if not opening:
            return
        name, separator = opening[:-1], ","
        yield from reply.read_call(name, _read_keywords(tools[name], reply))
    yield from reader.take("]")


def _read_keywords(parameters: Parameters, reply: ReplyParser) -> Waiting[bool]:
    reader, emit = reply.reader, reply.add_arguments
    emit("{")
    separator = ""
    while not (yield from reader.take_each(")")):
        name = yield from reader.take_name(parameters.kinds, ["="])
        if name is None:
            return False
        yield from reader.take("=")
        emit(f'{separator}"{escaped(name)}": ')
        if not (yield from PYTHON.pass_value(reader, emit)):
            return False
        yield from reader.take_each(",")
        separator = ", "
    emit("}")
    return True
