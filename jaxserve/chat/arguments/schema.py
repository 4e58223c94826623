"""A tool's JSON schema, taken apart for notations that llguidance's `%json` can't hold."""

import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from jaxserve.chat.arguments.patterns import FORMATS, searching_for
from jaxserve.chat.lark import ANY_TEXT
from jaxserve.errors import RequestError
from jaxserve.text.json_grammar import json_rule
from jaxserve.text.loose_schema import enforceable, referred_to
from jaxserve.utils.checks import brief

Case = dict[str, Any]
"""A schema with no choice left in it. It has an `enum`, or one `type`, or allows any value."""
Tools = Mapping[str, "Parameters"]
"""Those that may be called, by name."""

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_PLAIN_OBJECT = _ANNOTATIONS | _DEFINITIONS | {"type", "properties", "required"}
NUMBER_LIMITS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_IMPLIED_TYPES = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": NUMBER_LIMITS,
}
_BEYOND_A_CASE = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "additionalItems", "$dynamicRef"),
)
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_MOST_STEPS = 400  # A few references can stand for a vast number of cases, or for a loop.


class Member(NamedTuple):
    name: str
    schema: Any
    is_required: bool


class Parameters:
    """One tool's.

    Attributes:
        root: the schema that its arguments are held to.
        kinds: for each argument, the JSON types that it may have, or None for any.
        kinds_of_others: the same, for an argument that the schema doesn't name.
    """

    def __init__(self, name: str, schema: Mapping[str, Any] | None, is_strict: bool) -> None:
        self._name, self._is_strict = name, is_strict
        schema, whole = dict(schema or {}), dict[str, Any](type="object")
        self.root = whole | schema if is_strict else enforceable(schema) | whole
        if schema.keys() <= _PLAIN_OBJECT and _lists_all_it_requires(self.root):
            self.root["additionalProperties"] = False  # A function takes only what it names.
        self.kinds = {
            member.name: self.kinds_of(member.schema)
            for case in self._cases(self.root, count(), [])
            for member in members(case)
        }
        self.kinds_of_others = self.kinds_of(self.root.get("additionalProperties"))

    def kinds_of(self, schema: Any) -> set[str] | None:
        kinds: set[str] = set()
        for case in self._cases(schema, count(), []):
            if "enum" not in case and "type" not in case:
                return None
            kinds |= set(map(kind_of, case["enum"])) if "enum" in case else {case["type"]}
        return kinds or None

    def cases(self, schema: Any) -> list[Case]:
        """A value that fits any one of these fits the schema."""
        lost: list[str] = []
        cases = self._cases(schema, count(), lost)
        lost += (key for case in cases for key in _BEYOND_A_CASE if _limits(case, key))
        if lost:
            self.leave_out(lost[0])
        if not cases:
            raise RequestError("tools", f"have {brief(self._name)}, which no value fits")
        return cases

    def leave_out(self, keyword: str) -> None:
        if self._is_strict:
            tool = f"the strict tool {brief(self._name)}"
            problem = f"have {keyword} in {tool}, which this model's format can't enforce"
            raise RequestError("tools", f"{problem}: remove it, or make the tool not strict")

    def json_rule(self, part: Any) -> str:
        """For a part of the schema. It carries the whole along if it refers to that."""
        source = json.dumps(part if isinstance(part, Mapping) else {})
        if '"$ref": "#' in source:
            whole = json.dumps(json.loads(source) | {"$defs": {"whole": self.root}})
            source = whole.replace('"$ref": "#', '"$ref": "#/$defs/whole')
        options = {key: value for key, value in self.root.items() if key == "x-guidance"}
        return json_rule(json.loads(source) | options)

    def string_body(self, case: Case) -> str:
        """A terminal's expression for a string's characters, with no quotes or escapes."""
        limits = [searching_for(case["pattern"])] if "pattern" in case else []
        if case.get("format") in FORMATS:
            limits.append(f"/{FORMATS[case['format']]}/")
        elif "format" in case:
            self.leave_out(f"the format {brief(case['format'])}")
        if "minLength" in case or "maxLength" in case:
            limits.append(f"/(?s:.{repetition(case, 'minLength', 'maxLength')})/")
        return "(" + " & ".join(limits) + ")" if limits else ANY_TEXT

    def _cases(self, schema: Any, steps: Iterator[int], lost: list[str]) -> list[Case]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if next(steps) > _MOST_STEPS:
            lost.append("too many nested choices or references")
            return [{}]
        own = dict(schema)
        parts = list(own.pop("allOf", ()))
        if "$ref" in own:
            parts.append(self._resolve(own.pop("$ref"), lost))
        groups = [self._cases(part, steps, lost) for part in parts]
        for keyword in ("anyOf", "oneOf"):
            if keyword in own:
                branches = own.pop(keyword)
                groups.append([c for each in branches for c in self._cases(each, steps, lost)])
                types = {case.get("type") for case in groups[-1]} - {None, "number"}
                if keyword == "oneOf" and len(types) < len(groups[-1]):
                    lost.append("oneOf")  # A value might fit two of its branches.
        cases = _by_type(own)
        for group in groups:
            merged = (_merge(case, other, lost) for case in cases for other in group)
            cases = [case for case in merged if case is not None][:_MOST_STEPS]
        return cases

    def _resolve(self, reference: str, lost: list[str]) -> Any:
        if (target := referred_to(self.root, reference)) is None:
            lost.append(f"the $ref {brief(reference)}")
            return {}
        return target


def members(case: Case) -> list[Member]:
    """The properties that an object's schema names."""
    required = case.get("required")
    names = dict.fromkeys(required if isinstance(required, list) else ())
    schemas = dict.fromkeys(names, case.get("additionalProperties", {}))
    schemas |= case.get("properties") or {}
    return [
        Member(name, each, name in names) for name, each in schemas.items() if each is not False
    ]


def repetition(case: Case, least: str, most: str) -> str:
    return f"{{{int(case.get(least, 0))},{int(case[most]) if most in case else ''}}}"


def kind_of(value: Any) -> str:
    return "null" if value is None else _KINDS.get(type(value), "object")


def is_of_kind(value: Any, kind: str) -> bool:
    return kind_of(value) == kind or (kind_of(value), kind) == ("integer", "number")


def _lists_all_it_requires(schema: Case) -> bool:
    return all(name in (schema.get("properties") or ()) for name in schema.get("required") or ())


def _limits(case: Case, keyword: str) -> bool:
    return keyword in case and (keyword != "uniqueItems" or bool(case[keyword]))


def _by_type(schema: Case) -> list[Case]:
    case = {key: value for key, value in schema.items() if key not in _ANNOTATIONS | _DEFINITIONS}
    if "const" in case:
        case["enum"] = [case.pop("const")]
    implied = [kind for kind, keys in _IMPLIED_TYPES.items() if case.keys() & keys]
    types = case.get("type") or implied
    if not types:
        return [case]
    typed = (case | {"type": kind} for kind in ([types] if isinstance(types, str) else types))
    return [each for each in map(_with_enum_of_its_type, typed) if each is not None]


def _with_enum_of_its_type(case: Case) -> Case | None:
    if "enum" in case and "type" in case:
        case = case | {"enum": [v for v in case["enum"] if is_of_kind(v, case["type"])]}
    return None if case.get("enum") == [] else case


def _merge(first: Case, second: Case, lost: list[str]) -> Case | None:
    """What fits both, or None if nothing does."""
    merged = first | second
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if ours == theirs:
            continue
        if key == "type":
            if {ours, theirs} != {"integer", "number"}:
                return None
            merged[key] = "integer"
        elif key == "enum":
            merged[key] = [value for value in ours if value in theirs]
        elif key == "required":
            merged[key] = [*ours, *theirs]
        elif key == "properties":
            both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[key] = ours | theirs | both
        else:
            lost.append(f"two values of {brief(key)} for one place")
    return _with_enum_of_its_type(merged)
