"""Lets a parser be written as straight code, though its text arrives in pieces.

Each method is a generator that yields while it needs more text: call it with `yield from`.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

_JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)


class Reader:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet taken."""
        self.has_ended = False

    def sees(self, prefix: str) -> Waiting[bool]:
        while len(self.text) < len(prefix) and prefix.startswith(self.text) and not self.has_ended:
            yield
        return self.text.startswith(prefix)

    def take(self, prefix: str) -> Waiting[str]:
        """The prefix if the text opens with it, and otherwise nothing."""
        return self._cut(len(prefix) if (yield from self.sees(prefix)) else 0)

    def take_run(self, characters: str = " \t\r\n") -> Waiting[str]:
        while not (self.text.lstrip(characters) or self.has_ended):
            yield
        return self._cut(len(self.text) - len(self.text.lstrip(characters)))

    def pass_until(self, markers: Sequence[str], emit: Callable[[str], None]) -> Waiting[str]:
        """Emits the text before the first of the markers, and takes that one, if any comes."""
        while True:
            found = [(at, marker) for marker in markers if (at := self.text.find(marker)) >= 0]
            if found or self.has_ended:
                start, marker = min(found, default=(len(self.text), ""))
                emit(self._cut(start))
                return self._cut(len(marker))
            held = max(n for m in markers for n in range(len(m)) if self.text.endswith(m[:n]))
            emit(self._cut(len(self.text) - held))
            yield

    def pass_rest(self, emit: Callable[[str], None]) -> Waiting[None]:
        while True:
            emit(self._cut(len(self.text)))
            yield

    def take_object(self) -> Waiting[str]:
        """From an opening brace to the one that matches it, or to the end. It may not be JSON."""
        if not (yield from self.sees("{")):
            return ""
        depth, in_string, scanned = 0, False, 0
        while True:
            for token in _JSON_SYNTAX.finditer(self.text, scanned):
                if token[0] == "\\":  # What it escapes is yet to come.
                    break
                scanned = token.end()
                in_string ^= token[0] == '"'
                depth += 0 if in_string else {"{": 1, "}": -1}.get(token[0], 0)
                if depth == 0:
                    return self._cut(scanned)
            else:
                scanned = len(self.text)
            if self.has_ended:
                return self._cut(len(self.text))
            yield

    def _cut(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken
