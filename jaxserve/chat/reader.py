"""Lets a parser be written as straight code, though its text arrives in pieces.

Each method is a generator that yields while it needs more text: call it with `yield from`.
"""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

_JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)


class Reader:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet taken."""
        self.has_ended = False
        self.is_cut_short = False
        """Whether it ended for another reason than a stop."""
        self._taken: list[str] = []

    def mark(self) -> int:
        """A place to `rewind` to."""
        return len(self._taken)

    def rewind(self, mark: int) -> None:
        self.text = "".join(self._taken[mark:]) + self.text
        del self._taken[mark:]

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while not (self.text or self.has_ended):
            yield
        return self.text[:1]

    def sees(self, prefix: str) -> Waiting[bool]:
        while len(self.text) < len(prefix) and prefix.startswith(self.text) and not self.has_ended:
            yield
        return self.text.startswith(prefix)

    def take(self, prefix: str) -> Waiting[str]:
        """The prefix if the text opens with it, and otherwise nothing."""
        return self._cut(len(prefix) if (yield from self.sees(prefix)) else 0)

    def take_any(self, prefixes: Collection[str]) -> Waiting[str]:
        """The longest that the text opens with."""
        for prefix in sorted(prefixes, key=len, reverse=True):
            if (yield from self.take(prefix)):
                return prefix
        return ""

    def take_each(self, *parts: str) -> Waiting[bool]:
        """Whether these follow, each after any whitespace. It stops at the first that doesn't."""
        for part in parts:
            yield from self.take_run()
            if not (yield from self.take(part)):
                return False
        return True

    def skip_closing(self, marker: str) -> Waiting[None]:
        """Takes whitespace and the marker, or as much of it as came before the end."""
        if not (yield from self.take_each(marker)) and marker.startswith(self.text):
            self._cut(len(self.text))

    def take_name(self, known: Collection[str], endings: Sequence[str]) -> Waiting[str | None]:
        """What comes before one of the endings, which stays. A known name may hold one itself."""
        for name in sorted(known, key=len, reverse=True):
            for ending in endings:
                if (yield from self.sees(name + ending)):
                    return self._cut(len(name))
        return (yield from self.take_before(endings))

    def take_before(self, endings: Sequence[str]) -> Waiting[str | None]:
        """The ending stays. If none comes, the result is None."""
        pieces: list[str] = []
        if not (yield from self.pass_until(endings, pieces.append)):
            return None
        self.rewind(self.mark() - 1)
        return "".join(pieces)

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

    def pass_object(self, emit: Callable[[str], None]) -> Waiting[bool]:
        """Emits from an opening brace to the one that matches it. Returns whether that came."""
        if not (yield from self.sees("{")):
            return False
        depth, in_string = 0, False
        while True:
            settled = len(self.text)
            for token in _JSON_SYNTAX.finditer(self.text):
                if token[0] == "\\" and not self.has_ended:  # What it escapes is yet to come.
                    settled = token.start()
                in_string ^= token[0] == '"'
                depth += 0 if in_string else {"{": 1, "}": -1}.get(token[0], 0)
                if depth == 0:
                    emit(self._cut(token.end()))
                    return True
            emit(self._cut(settled))
            if self.has_ended:
                return False
            yield

    def _cut(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        if taken:
            self._taken.append(taken)
        return taken
