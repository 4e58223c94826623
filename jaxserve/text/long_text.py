"""Tokenises a text a window at a time. The tokenizer takes some hundreds of bytes a character."""

from bisect import bisect_left
from collections.abc import Iterator

import tokenizers

WINDOW = 2**17
"""In characters."""
_OVERLAP = 4096
_AGREEMENT = 4  # Tokens that two windows must share, at the same places, to be joined there.


def token_runs(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Together they are the whole text's tokens, with no special token added."""
    # Unlike `encode`, the batch calls let other threads run meanwhile.
    if len(text) <= WINDOW:
        yield backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return
    tokens, end = _tokens(backend, text, 0), WINDOW
    while end < len(text):
        # A window's ends may be tokenised wrongly, so the next starts well before this one's.
        restart = tokens[max(bisect_left(tokens, (end - _OVERLAP,)) - 1, 0)][0]
        following = _tokens(backend, text, restart)
        if restart + WINDOW <= end or not (joint := _joint(tokens, following, end - _OVERLAP // 2)):
            raise ValueError(f"has a word near index {end} that is too long to tokenise")
        yield [token_id for _, _, token_id in tokens[: joint[0]]]
        tokens, end = following[joint[1] :], restart + WINDOW
    yield [token_id for _, _, token_id in tokens]


def _tokens(backend: tokenizers.Tokenizer, text: str, start: int) -> list[tuple[int, int, int]]:
    """Each one's start, end and id."""
    (found,) = backend.encode_batch([text[start : start + WINDOW]], add_special_tokens=False)
    spans = zip(found.offsets, found.ids, strict=True)
    return [(start + first, start + last, token_id) for (first, last), token_id in spans]


def _joint(before: list, after: list, place: int) -> tuple[int, int] | None:
    """The indices of a character's first token, at or before `place`, at which the two agree."""
    for index in reversed(range(bisect_left(after, (place,)))):
        start = (after[index][0],)
        ours, theirs = bisect_left(before, start), bisect_left(after, start)
        if before[ours : ours + _AGREEMENT] == after[theirs : theirs + _AGREEMENT]:
            return ours, theirs
    return None
