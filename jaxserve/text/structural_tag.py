"""vLLM's `structural_tag`, as a Lark grammar: free text, in which a trigger opens a fixed form."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from jaxserve.text.json_grammar import json_rule
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief

Format = dict[str, Any]

_KINDS: dict[type, str] = {str: "a string", dict: "an object", list: "a non-empty list"}
_MARKER = re.compile(r"(<[^<>\s]{1,80}>|\[[^][\s]{1,80}\])")  # As special tokens are spelt.


def structural_tag_grammar(source: str, tokenizer: Tokenizer) -> str:
    """Raises `ValueError` for one that is malformed, or of a type that isn't known."""
    tag, writer = json.loads(source), _Writer(tokenizer)
    if isinstance(tag, dict) and "structures" in tag:
        tags = [_as_tag(structure) for structure in _field(tag, "structures", list)]
        tag = {"format": {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}}
    start = writer.of(_field(tag, "format", dict))
    return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *writer.rules])


def _as_tag(structure: Any) -> Format:
    content = {"type": "json_schema", "json_schema": _field(structure, "schema", dict)}
    return {"begin": structure.get("begin"), "content": content, "end": structure.get("end")}


class _Writer:
    """Each method gives the right side of a rule, and may add others to `rules`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.rules = tokenizer, list[str]()

    def of(self, format: Format) -> str:
        match kind := _field(format, "type", str):
            case "const_string":
                return self._literal(_field(format, "value", str))
            case "json_schema" if format.get("style", "json") == "json":
                return self._rule(json_rule(_field(format, "json_schema", dict)))
            case "regex":
                return f"/{regex_to_lark(_field(format, 'pattern', str), '')}/"
            case "any_text" if not format.get("excludes"):
                return "TEXT"
            case "sequence":
                return " ".join(map(self.of, _field(format, "elements", list)))
            case "or":
                return _either(list(map(self.of, _field(format, "elements", list))))
            case "tag":
                return self._tag(format)
            case "tags_with_separator":
                return self._separated(format)
            case "triggered_tags" if not format.get("excludes"):
                return self._triggered(format)
        raise ValueError(f"the format {brief(kind)} is not supported, or not with these options")

    def _tag(self, tag: Format, written: str = "") -> str:
        """After the part of its beginning that is already `written`."""
        begin = self._literal(_field(tag, "begin", str).removeprefix(written))
        content, end = _field(tag, "content", dict), _field(tag, "end", str)
        if content == {"type": "any_text"} and end:
            return f"{begin} {self._text_until(end)}"
        return f"{begin} {self.of(content)} {self._literal(end)}"

    def _separated(self, format: Format) -> str:
        tag = self._rule(_either(list(map(self._tag, _field(format, "tags", list)))))
        separator = self._literal(_field(format, "separator", str))
        tags = tag if format.get("stop_after_first") else f"{tag} ({separator} {tag})*"
        return tags if format.get("at_least_one") else f"({tags})?"

    def _triggered(self, format: Format) -> str:
        tags, triggers = _field(format, "tags", list), _field(format, "triggers", list)
        if not all(trigger and isinstance(trigger, str) for trigger in triggers):
            raise ValueError("triggers must be non-empty strings")
        endings: dict[str, list[str]] = {}
        for tag in tags:
            begin = _field(tag, "begin", str)
            own = [trigger for trigger in triggers if begin.startswith(trigger)]
            if len(own) != 1:
                raise ValueError(f"{brief(begin)} must start with exactly one of the triggers")
            endings.setdefault(own[0], []).append(self._tag(tag, own[0]))
        rests = {trigger: self._rule(_either(own)) for trigger, own in endings.items()}
        at_once = _either([f"{self._literal(key)} {rest}" for key, rest in rests.items()])
        later = _either([f"{self._text_until(key)} {rest}" for key, rest in rests.items()])
        if format.get("stop_after_first"):
            return at_once if format.get("at_least_one") else _either([later, "TEXT"])
        return f"{at_once if format.get('at_least_one') else ''} {later}* TEXT"

    def _text_until(self, ending: str) -> str:
        """No text holds a special token, so only text needs to stop at its first match."""
        first, *others = self._symbols(ending)
        head = self._rule(f"TEXT {first}", "" if first.startswith("<[") else "[lazy]")
        return " ".join([head, *others])

    def _literal(self, text: str) -> str:
        return " ".join(self._symbols(text)) or '""'

    def _symbols(self, text: str) -> list[str]:
        """Its special tokens, and the strings between them."""
        symbols, plain = [], ""
        for piece in _MARKER.split(text):
            if (symbol := self._tokenizer.grammar_symbol(piece)).startswith("<["):
                symbols += [json.dumps(plain, ensure_ascii=False), symbol]
                plain = ""
            else:
                plain += piece
        symbols.append(json.dumps(plain, ensure_ascii=False))
        return [symbol.replace("\x7f", r"\u007f") for symbol in symbols if symbol != '""']

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"part_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _field(owner: Any, name: str, kind: type) -> Any:
    value = owner.get(name) if isinstance(owner, dict) else None
    if not isinstance(value, kind) or value == []:
        raise ValueError(f"structural_tag needs {name} to be {_KINDS[kind]}, not {brief(value)}")
    return value
