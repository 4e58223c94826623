"""Values that nest as JSON's do, but have strings, keys and words of their own, as Python's."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from jaxserve.chat.arguments.schema import NUMBER_LIMITS, Case, Parameters, members
from jaxserve.chat.lark import GAP, Grammar, literal, one_of
from jaxserve.chat.reader import Reader, Waiting
from jaxserve.text.json_grammar import json_rule

Emit = Callable[[str], None]

WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
COMMA = f'"," {GAP}'
_EVERY_TYPE = "string", "number", "boolean", "null", "array", "object"


def words_for(*values: Any) -> str:
    """In JSON's spelling or in Python's, since templates write both."""
    return one_of(literal(word) for word, value in WORDS.items() if value in values)


def escaped(text: str) -> str:
    """As the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Keys(ABC):
    """How an object's keys are written, each with what leads to its value."""

    @abstractmethod
    def key(self, grammar: Grammar, name: str) -> str: ...

    @abstractmethod
    def other_key(self, grammar: Grammar, known: Collection[str]) -> str: ...

    def members(
        self, grammar: Grammar, case: Case, value: Callable[[Any], str], between: str
    ) -> str:
        """An object's, in any order. `value` gives the rule for a schema."""
        required, optional, others = list[str](), list[str](), list[str]()
        for member in members(case):
            rule = f"{self.key(grammar, member.name)} {value(member.schema)}"
            (required if member.is_required else optional).append(rule)
        if (schema := case.get("additionalProperties", True)) is not False:
            known = [*(case.get("properties") or ()), *(each.name for each in members(case))]
            others.append(f"{self.other_key(grammar, known)} {value(schema)}")
        return grammar.in_any_order(required, optional, others, between)


def none_of(grammar: Grammar, pattern: str, known: Collection[str]) -> str:
    return grammar.terminal(f"{pattern} & ~{one_of(map(literal, known))}" if known else pattern)


class Notation(Keys):
    quotes: tuple[str, ...]
    """What may open a string."""

    @abstractmethod
    def string(self, grammar: Grammar, parameters: Parameters, case: Case) -> str:
        """Any that fits the schema."""

    @abstractmethod
    def constant_string(self, grammar: Grammar, text: str) -> str: ...

    @abstractmethod
    def pass_string(self, reader: Reader, quote: str, emit: Emit) -> Waiting[bool]:
        """From after its opening quote, as the inside of a JSON string."""

    def pass_value(self, reader: Reader, emit: Emit) -> Waiting[bool]:
        """Emits one value as JSON, and returns whether it was whole."""
        depth = 0
        while True:
            yield from reader.take_run()
            if quote := (yield from reader.take_any(self.quotes)):
                emit('"')
                if not (yield from self.pass_string(reader, quote, emit)):
                    return False
                emit('"')
            elif sign := (yield from reader.take_any("{[]},:" if depth else "{[")):
                depth += (sign in "{[") - (sign in "]}")
                emit(sign + " " * (sign in ",:"))
            elif word := (yield from reader.take_before(",:)]}<")):
                emit(_as_json(word.strip(), is_key=reader.text.startswith(":")))
            else:
                return False
            if depth == 0:
                return True


def _as_json(word: str, is_key: bool) -> str:
    if not is_key and re.fullmatch(NUMBER, word):
        return word
    return json.dumps(word if is_key else WORDS.get(word, word), ensure_ascii=False)


class ValueRules:
    """Turns the parts of one tool's schema into rules for a notation."""

    def __init__(self, notation: Notation, grammar: Grammar, parameters: Parameters) -> None:
        self._notation, self._grammar, self._parameters = notation, grammar, parameters
        self._names: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._grammar.new_name()  # First, since a schema may hold itself.
            cases = self._parameters.cases(schema)
            self._grammar.define(self._names[key], " | ".join(map(self._case, cases)))
        return self._names[key]

    def _case(self, case: Case) -> str:
        if "enum" in case:
            return one_of(map(self._constant, case["enum"]))
        match case.get("type"):
            case "string":
                return self._notation.string(self._grammar, self._parameters, case)
            case "number" | "integer":
                kept = {key: case[key] for key in ("type", *NUMBER_LIMITS) if key in case}
                return self._grammar.rule(json_rule(kept))
            case "boolean":
                return words_for(True, False)
            case "null":
                return words_for(None)
            case "array":
                return f'"[" {GAP} {self._items(case)} {GAP} "]"'
            case "object":
                inside = self._notation.members(self._grammar, case, self.value, COMMA)
                return f'"{{" {GAP} {inside} {GAP} "}}"'
            case None:
                return self.value({"type": _EVERY_TYPE})
        raise ValueError(f"there is no type {case['type']!r}")

    def _items(self, case: Case) -> str:
        first, rest = case.get("prefixItems", []), case.get("items", True)
        if isinstance(rest, list):  # The older way to write a tuple.
            first, rest = rest, False
        least, most = int(case.get("minItems", 0)), case.get("maxItems")
        if most == 0 or (rest is False and not first):
            return ""
        leading = [self.value(schema) for schema in first[:most] or [rest]]
        items = f" {COMMA} ".join(leading)
        if rest is not False and (most is None or most > len(leading)):
            upper = "" if most is None else int(most) - len(leading)
            items += f" ({COMMA} {self.value(rest)}){{{max(least - len(leading), 0)},{upper}}}"
        return items if least else f"({items})?"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._notation.constant_string(self._grammar, value)
        if isinstance(value, list):
            return '"[" ' + f" {COMMA} ".join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            pairs = (
                f"{self._notation.key(self._grammar, name)} {self._constant(item)}"
                for name, item in value.items()
            )
            return '"{" ' + f" {COMMA} ".join(pairs) + ' "}"'
        if value is None or isinstance(value, bool):
            return words_for(value)
        return literal(json.dumps(value, allow_nan=False))
