"""Finds the varying text that keeps prompts from sharing a long prefix."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxserve.text.tokenizer import Tokenizer
from jaxserve.traces.trace import Entry
from jaxserve.tuning.hit_rate import hit_rate

_RUN = 16  # Tokens that must be equal for two places to be compared.
_ONE_PLACE_IN = 8
_LEAST_SHARED, _SEARCHED, _NEARBY = 48, 4096, 32
_MOST_TRIED, _MOST_SHOWN, _LEAST_GAIN = 8, 3, 0.02
_KINDS = {
    "an id": r"\b(?=[a-f-]*\d)(?=[\d-]*[a-f])[\da-f]{8}[\da-f-]*\b",
    "a timestamp": r"\d:\d\d|\d{4}-\d\d|\d/\d\d?/\d|\b1\d{9}(\d{3})?\b",
    "a number": r"^\D{0,12}\d+\D{0,12}$",
}


@dataclass(frozen=True, kw_only=True)
class Spoiler:
    prompts: int
    parts_at: int
    kind: str
    example: str
    shared_tokens: int
    hit_rate_before: float
    hit_rate_after: float

    def __str__(self) -> str:
        return (
            f"these {self.prompts:,} prompts part at token {self.parts_at:,}, at {self.kind}, and "
            f"then share {self.shared_tokens:,} tokens: move it to the end, and hits go from "
            f"{self.hit_rate_before:.0%} to {self.hit_rate_after:.0%} (it reads {self.example!r})"
        )


class _Match(NamedTuple):
    """Against an earlier prompt, and in its positions."""

    parts_at: int
    resumes_at: int


def find_spoilers(entries: Sequence[Entry], tokenizer: Tokenizer, block_size: int) -> list[Spoiler]:
    prompts = [np.array(entry.token_ids or [], np.int32) for entry in entries]
    groups = sorted(_matches(prompts).items(), key=lambda item: -len(item[1]))[:_MOST_TRIED]
    before, spoilers, explained = hit_rate(entries, block_size), [], set[int]()
    for first, matches in groups:
        usual = statistics.median_low(match.resumes_at for match in matches)
        alike = [match for match in matches if abs(match.resumes_at - usual) <= _NEARBY]
        start, end = min(m.parts_at for m in alike), max(m.resumes_at for m in alike)
        model, mended, shared = prompts[first], list(entries), []
        if first in explained:
            continue
        for index, own_end in _members(prompts, model, start, end):
            own = prompts[index]
            moved = np.concatenate([own[:start], own[own_end:], own[start:own_end]])
            mended[index] = replace(entries[index], token_ids=moved.tolist())
            shared.append(_common(own[own_end:], model[end:]))
            explained.add(index)
        if (after := hit_rate(mended, block_size)) - before >= _LEAST_GAIN:
            example = _words_around(tokenizer, model, start, end)
            kinds = (kind for kind, form in _KINDS.items() if re.search(form, example))
            spoiler = Spoiler(
                prompts=len(shared),
                parts_at=start,
                kind=next(kinds, "text that varies"),
                example=example[:80],
                shared_tokens=statistics.median_low(shared),
                hit_rate_before=before,
                hit_rate_after=after,
            )
            spoilers.append(spoiler)
    return sorted(spoilers, key=lambda spoiler: -spoiler.hit_rate_after)[:_MOST_SHOWN]


def _matches(prompts: list[np.ndarray]) -> dict[int, list[_Match]]:
    """By the earlier prompt: the first long stretch that each shares with one, after they part."""
    first_seen: dict[int, tuple[int, int]] = {}
    found = defaultdict(list)
    for index, own in enumerate(prompts):
        checked_to, has_match = 0, False
        for place, key in _landmarks(own[:_SEARCHED]):
            earlier, its_place = first_seen.setdefault(key, (index, place))
            if has_match or earlier == index or place < checked_to:
                continue
            other = prompts[earlier]
            back = _common(own[:place][::-1], other[:its_place][::-1])
            checked_to = place + (ahead := _common(own[place:], other[its_place:]))
            if not place == its_place == back and back + ahead >= _LEAST_SHARED:
                parts_at = _common(own, other)
                found[earlier].append(_Match(parts_at, max(its_place - back, parts_at)))
                has_match = True
    return found


def _landmarks(ids: np.ndarray) -> Iterator[tuple[int, int]]:
    """Runs of tokens, chosen by their content, so that equal text has them wherever it stands."""
    keys = np.zeros(max(len(ids) - _RUN + 1, 0), np.uint64)
    for offset in range(_RUN):
        keys += ids[offset : offset + len(keys)].astype(np.uint64)
        keys *= np.uint64(0x9E3779B97F4A7C15)
    places = np.flatnonzero((keys >> np.uint64(40)) % np.uint64(_ONE_PLACE_IN) == 0)
    return zip(places.tolist(), keys[places].tolist(), strict=True)


def _members(
    prompts: list[np.ndarray], model: np.ndarray, start: int, end: int
) -> Iterator[tuple[int, int]]:
    """The prompts that open as `model` does and later join it again, and where they do."""
    run = model[end : end + _RUN].tobytes()
    for index, own in enumerate(prompts):
        place = own.tobytes().find(run, start * own.itemsize)
        if place >= 0 and place % own.itemsize == 0 and _common(own, model) >= start:
            yield index, place // own.itemsize


def _common(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def _words_around(tokenizer: Tokenizer, ids: np.ndarray, start: int, end: int) -> str:
    """Tokens `start` to `end`, with the rest of the words that they cut."""
    before, own, after = (
        tokenizer.decode(part.tolist())
        for part in (ids[max(start - 24, 0) : start], ids[start:end], ids[end : end + 24])
    )
    return (re.split(r"\s", before)[-1] + own + re.split(r"\s", after)[0]).strip()
