"""Which tokens may come next in one completion, under its grammar and its bad words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from jaxserve.text.grammar import GrammarCompiler

GRAMMAR_FAILED = "the grammar failed: "


Banned = dict[tuple[int, ...], list[int]]
"""The tokens that would complete a bad word, after each run of tokens that opens one."""


def banned_tokens(tokenizer: Tokenizer, words: Sequence[str], vocab_size: int) -> Banned:
    banned = defaultdict(list)
    for word in map(str.lstrip, words):
        for spelling in (word, " " + word):
            ids = tokenizer.encode(spelling, add_special_tokens=False, field="bad_words")
            if ids and ids[-1] < vocab_size:
                banned[tuple(ids[:-1])].append(ids[-1])
    return dict(banned)


@dataclass(eq=False)
class Constraint:
    """A grammar and bad words, which a request's completions share."""

    vocab_size: int
    banned: Banned
    source: str | None = None
    """The grammar, as llguidance takes it."""
    matcher: "LLMatcher | None" = None
    """The source, compiled. It can't cross to another process, which must compile its own."""

    @property
    def is_compiled(self) -> bool:
        return self.source is None or self.matcher is not None

    def compile(self, compiler: "GrammarCompiler") -> None:
        if self.source is not None:
            self.matcher = compiler.matcher(self.source)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"matcher": None}


class GrammarState:
    """A mask has a bit for each token, the lowest bit of a byte first."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._opening_lengths = {len(opening) for opening in constraint.banned}
        self._matcher = constraint.matcher  # Shared, until it has a token to take.
        self._output: list[int] = []

    @property
    def num_taken(self) -> int:
        return len(self._output)

    @property
    def failure(self) -> str | None:
        if self._matcher and self._matcher.is_error():
            return GRAMMAR_FAILED + self._matcher.get_error().partition("\n")[0][:200]
        return None

    def masks(self, new_tokens: Sequence[int], drafts: Sequence[int]) -> Iterator[np.ndarray]:
        """Takes the new tokens. Yields the next token's mask, and then one after each draft."""
        if self._matcher and self._matcher is self._constraint.matcher:
            self._matcher = self._matcher.deep_copy()
        self._output += new_tokens
        matcher = self._matcher
        for token in new_tokens:
            if matcher and not matcher.is_stopped():  # Once it is, only the end of text follows.
                matcher.consume_token(token)
        recent = self._output[-max(self._opening_lengths, default=0) - 1 :]
        yield self._mask(matcher, recent)
        matcher = matcher.deep_copy() if matcher and drafts else matcher
        for depth, draft in enumerate(drafts, 1):
            if matcher and not (matcher.is_stopped() or matcher.try_consume_tokens([draft])):
                matcher = None  # No draw can equal this draft, so the later rows go unused.
            yield self._mask(matcher, [*recent, *drafts[:depth]])

    def _mask(self, matcher: "LLMatcher | None", recent: list[int]) -> np.ndarray:
        size = -(-self._constraint.vocab_size // 8)
        bits = matcher.compute_bitmask()[:size] if matcher else b"\xff" * size
        allowed = np.frombuffer(bits, np.uint8)
        narrowed = allowed.copy()
        for length in self._opening_lengths:
            for token in self._constraint.banned.get(tuple(recent[-length:] if length else ()), ()):
                narrowed[token // 8] &= 0xFF ^ (1 << token % 8)
        return narrowed if narrowed.any() else allowed
