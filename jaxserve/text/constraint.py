"""Which tokens may come next in one completion, under its grammar and its bad words."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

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
    """With a grammar, that of its vocabulary, which may exceed the model's."""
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


class NextToken(NamedTuple):
    """What limits the token at one place."""

    matcher: "LLMatcher | None"
    banned: list[int]
    vocab_size: int


class GrammarState:
    """How far one completion has come in its `Constraint`."""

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

    def advance(self, new_tokens: Sequence[int], drafts: Sequence[int]) -> list[NextToken]:
        """Takes the new tokens. Returns the place of the next one, and one after each draft."""
        constraint = self._constraint
        if self._matcher and self._matcher is constraint.matcher:
            self._matcher = self._matcher.deep_copy()
        self._output += new_tokens
        matcher = self._matcher
        for token in new_tokens:
            if matcher and not matcher.is_stopped():  # Once it is, only the end of text follows.
                matcher.consume_token(token)
        recent = self._output[-max(self._opening_lengths, default=0) - 1 :]
        places = [self._place(matcher, recent)]
        for draft in drafts:
            matcher, recent = matcher.deep_copy() if matcher else None, [*recent, draft]
            if matcher and not (matcher.is_stopped() or matcher.try_consume_tokens([draft])):
                matcher = None  # No draw can equal this draft, so the later rows go unused.
            places.append(self._place(matcher, recent))
        return places

    def _place(self, matcher: "LLMatcher | None", recent: list[int]) -> NextToken:
        openings = (tuple(recent[-length:] if length else ()) for length in self._opening_lengths)
        banned = [token for each in openings for token in self._constraint.banned.get(each, ())]
        return NextToken(matcher, banned, self._constraint.vocab_size)


def compute_masks(places: Sequence[NextToken]) -> np.ndarray:
    """uint8 `[places, bytes]`: a bit for each token, the lowest bit of a byte first."""
    width = max(place.vocab_size for place in places)
    words = np.full((len(places), -(-width // 32)), -1, np.int32)
    matchers = [(place.matcher, row) for row, place in enumerate(places) if place.matcher]
    if matchers:
        from jaxserve.text.grammar import fill_masks  # Bad words work without llguidance.

        fill_masks(matchers, words)
    masks = words.view(np.uint8)
    for mask, place in zip(masks, places, strict=True):
        if place.banned:
            narrowed = mask.copy()
            for token in place.banned:
                narrowed[token // 8] &= 0xFF ^ (1 << token % 8)
            if narrowed.any():  # Otherwise the grammar wins.
                mask[:] = narrowed
    return masks
