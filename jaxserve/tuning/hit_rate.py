"""The share of prompt tokens that a prefix cache of any size could supply."""

from collections.abc import Sequence

from jaxserve.traces.trace import Entry


def hit_rate(entries: Sequence[Entry], block_size: int) -> float:
    """It counts earlier prompts only, since a trace has no replies."""
    paths: dict[int, None] = {}
    hits = 0
    for entry in entries:
        blocks: Sequence[object] = entry.hash_ids
        size, path, known = entry.block_size, 0, 0
        if ids := entry.token_ids:
            size = block_size
            blocks = [tuple(ids[start : start + size]) for start in range(0, len(ids), size)]
        for block in blocks:
            path = hash((path, block))
            known += path in paths
            paths[path] = None
        # As in the engine: whole blocks, and never the last token.
        hits += min(known * size, entry.input_length - 1) // block_size * block_size
    return max(hits, 0) / max(sum(entry.input_length for entry in entries), 1)
