"""Which tokens may come next in one sample, under its grammar and its bad words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher

GRAMMAR_FAILED = "the grammar failed: "


@dataclass(frozen=True)
class Constraint:
    """What a job's samples share."""

    vocab_size: int
    matcher: "LLMatcher | None"
    banned: dict[tuple[int, ...], list[int]]
    """The tokens that would complete a bad word, after each run of tokens that opens one."""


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
