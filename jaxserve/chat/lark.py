"""Builds a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So free text that ends at a marker is one
lazy lexeme with that marker, unless the marker is a special token, which no text matches.
"""

import json
from collections.abc import Iterable, Sequence

from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import MAX_GRAMMAR_CHARACTERS
from jaxserve.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \t\r\n]{1,8}/?"
"""Optional whitespace. With no bound, a model can write it until its tokens run out."""
_MOST_TRACKED = 64  # The bits of a rule's parameter.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: Iterable[str]) -> str:
    return "(" + " | ".join(expressions) + ")"


class Grammar:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._num_names = self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "rule") -> str:
        """For a rule that refers to itself. `define` it afterwards."""
        self._num_names += 1
        return f"{prefix}_{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            problem = f"needs a grammar of over {MAX_GRAMMAR_CHARACTERS} characters"
            raise RequestError("structured_outputs", problem)
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """One lexeme. Only here and in `lazy` may `&` and `~` be used."""
        return self._named("TERMINAL", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, and then wins over all that would go on."""
        return self._named("rule", body, "[lazy]")

    def is_special(self, marker: str) -> bool:
        return bool(self.tokenizer.ids_of([marker]) & self.tokenizer.special_ids)

    def marker(self, marker: str) -> str:
        return self.tokenizer.grammar_symbol(marker)

    def text(self, without: str, body: str = ANY_TEXT) -> str:
        """Text that doesn't spell a marker, which a parser would take for the marker itself."""
        return self.terminal(f"({body}) & ~({ANY_TEXT} {literal(without)} {ANY_TEXT})")

    def until(self, marker: str, body: str = ANY_TEXT, then: str = "") -> str:
        """Text that matches `body`, the first `marker`, and `then`."""
        if self.is_special(marker):
            return f"{self.text(marker, body)} {self.marker(marker)} {literal(then) * bool(then)}"
        ending = literal(marker + then)
        if body == ANY_TEXT:
            return self.lazy(f"{body} {ending}")
        return self.lazy(f"(({body}) {ending}) & ~({ANY_TEXT} {ending} /(?s:.+)/)")

    def opened_by(self, marker: str) -> str:
        """A marker at the start of a reply, where free text may begin instead."""
        if self.is_special(marker):
            return rf'"\n"? {self.marker(marker)}'
        return self.lazy(rf'"\n"? {literal(marker)}')

    def tokens_until(self, marker: str, most: int) -> str:
        """At most that many ordinary tokens, and then a marker that is one token.

        llguidance's `max_tokens` is no use here: it forces no marker after part of a character.
        """
        [closing] = self.tokenizer.ids_of([marker])
        spans: list[list[int]] = []
        for token_id in sorted(self.tokenizer.special_ids | {closing}):
            if spans and spans[-1][1] == token_id - 1:
                spans[-1][1] = token_id
            else:
                spans.append([token_id, token_id])
        others = ",".join(f"{first}-{last}" for first, last in spans)
        return f"<[^{others}]>{{0,{most}}} <[{closing}]>" if most else f"<[{closing}]>"

    def in_any_order(
        self, required: Sequence[str], optional: Sequence[str], others: Sequence[str], between: str
    ) -> str:
        """Each required part once, each optional one at most once, and the others at will."""
        if len(required) > _MOST_TRACKED:
            last = _MOST_TRACKED - 1
            required = [*required[:last], f" {between} ".join(required[last:])]
        parts = [*required, *optional]
        tracked, untracked = parts[:_MOST_TRACKED], [*parts[_MOST_TRACKED:], *others]
        if not tracked:
            other = one_of(untracked)
            return f"({other} ({between} {other})*)?" if untracked else ""

        # The parameter has a bit for each part that has been written.
        part, rest = self.new_name(), self.new_name()
        choices = [
            f"{self.rule(body)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, body in enumerate(tracked)
        ]
        choices += [f"{self.rule(body)} {rest}::_" for body in untracked]
        self.define(f"{part}::_", " | ".join(choices))
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        self.define(f"{rest}::_", f'""{may_end} | {self.rule(between)} {part}::_{may_go_on}')
        return self.rule(f"{part}::0x0") + ("" if required else "?")

    def _named(self, prefix: str, body: str, attribute: str = "") -> str:
        key = prefix, body, attribute
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attribute, body)
        return self._names[key]
