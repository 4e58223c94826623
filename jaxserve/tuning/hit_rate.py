"""The share of prompt tokens that a prefix cache of any size could supply."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxserve.traces.trace import Entry

_COMMON = 20  # Of so many requests, the one that misses is beyond their p95.


def hit_rate(entries: Sequence[Entry], block_size: int) -> float:
    """It counts earlier prompts only, since a trace has no replies."""
    seen: set[int] = set()
    hits = 0
    for entry in entries:
        prefixes = dict(_prefixes(entry, block_size))
        known = max((length for key, length in prefixes.items() if key in seen), default=0)
        seen.update(prefixes)
        # As in the engine: whole blocks, and never the last token.
        hits += min(known, entry.input_length - 1) // block_size * block_size
    return max(hits, 0) / max(sum(entry.input_length for entry in entries), 1)


def common_prefixes(
    part: Sequence[Entry], entries: Sequence[Entry], block_size: int
) -> list[tuple[Entry, int]]:
    """Those in `part` that many `entries` share: each as a request with it, and its length."""
    uses = Counter(key for entry in entries for key, _ in _prefixes(entry, block_size))
    found = {}
    for entry in part:
        if common := [each for each in _prefixes(entry, block_size) if uses[each[0]] >= _COMMON]:
            key, length = common[-1]
            found[key] = entry, length
    return list(found.values())


def _prefixes(entry: Entry, block_size: int) -> Iterator[tuple[int, int]]:
    """A key for the prompt up to the end of each block, and its length."""
    blocks: Sequence[object] = entry.hash_ids
    size, key = entry.block_size, 0
    if ids := entry.token_ids:
        size = block_size
        blocks = [tuple(ids[start : start + size]) for start in range(0, len(ids), size)]
    for count, block in enumerate(blocks, 1):
        yield (key := hash((key, block))), min(count * size, entry.input_length)
