"""Cut a ragged batch into tiles, in plain JAX.

A list depends on the batch's lengths alone, so XLA computes it once for all the layers of a step.
Its size is a static bound, and the tiles in use come first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.problem import Problem

WHOLE = -1
"""The `piece` of a tile that covers all the keys its queries see."""


class Tile(NamedTuple):
    """Consecutive queries of one request and a range of its keys; or, with arrays, many such."""

    request: Array
    first_token: Array  # in the flat batch
    tokens: Array  # 0 if the tile is not in use
    position: Array  # of the first token, in its request
    kv_start: Array  # the start of a page
    kv_end: Array
    piece: Array  # which partial result this tile gives, or WHOLE

    def has_key(self, position: Array) -> Array:
        return (position >= self.kv_start) & (position < self.kv_end)

    @classmethod
    def read(cls, table: Any, index: Array) -> Self:
        """In a kernel, load one row of a `WorkList.table`."""
        return cls(*(table[index, column] for column in range(len(cls._fields))))


class Split(NamedTuple):
    """Queries whose keys were shared out among tiles, and the partial results to merge."""

    first_token: Array
    tokens: Array
    first_piece: Array
    pieces: Array

    @classmethod
    def read(cls, table: Any, index: Array) -> Self:
        """In a kernel, load one row of a `WorkList.table`."""
        return cls(*(table[index, column] for column in range(len(cls._fields))))


class WorkList(NamedTuple):
    table: Array  # int32[capacity, fields]
    used: Array  # int32[1]: how many rows are in use


class SplitList(NamedTuple):
    """The work of a merge. A job is one query head of one token of one split."""

    table: Any  # int32[capacity, fields]
    used: Any  # int32[1]: how many rows are in use
    most_tokens: Any  # int32[1]: of any of those

    def num_jobs(self, q_heads: int) -> Array:
        return self.most_tokens[0] * self.used[0] * q_heads

    def run_job(
        self, job: Array, q_heads: int, merge: Callable[[Split, Array, Array], None]
    ) -> None:
        """In a kernel, call `merge(split, token, q_head)`, unless the split has no such token."""
        pair = lax.div(job, q_heads)
        split = Split.read(self.table, lax.rem(pair, self.used[0]))
        token = lax.div(pair, self.used[0])
        pl.when(token < split.tokens)(lambda: merge(split, token, lax.rem(job, q_heads)))


class Partials(NamedTuple):
    """What each piece of a split tile gives, for each of its query rows."""

    out: Any  # normalized over the piece's keys
    log2_normalizer: Any


def cut_queries(
    problem: Problem,
    kv_lens: Array,
    query_starts: Array,
    tile_tokens: int,
    *,
    longer_than: int = 0,
) -> Tile:
    """Tile every request that has more than `longer_than` queries."""
    q_lens = jnp.diff(query_starts)
    counts = jnp.where(q_lens > longer_than, _ceil_div(q_lens, tile_tokens), 0)
    most_requests = min(len(kv_lens), problem.tokens // (longer_than + 1))
    capacity = (problem.tokens + most_requests * (tile_tokens - 1)) // tile_tokens
    request, nth, in_use = _expand(counts, capacity)
    offset = nth * tile_tokens
    tokens = jnp.where(in_use, jnp.minimum(q_lens[request] - offset, tile_tokens), 0)
    return _tile(problem, kv_lens, query_starts, request, offset, tokens)


def short_requests(problem: Problem, kv_lens: Array, query_starts: Array, tile_tokens: int) -> Tile:
    """One tile for each request, in use if all its queries fit."""
    q_lens = jnp.diff(query_starts)
    request = jnp.arange(len(kv_lens), dtype=jnp.int32)
    tokens = jnp.where(q_lens <= tile_tokens, q_lens, 0)
    return _tile(problem, kv_lens, query_starts, request, 0, tokens)


def cut_keys(
    tiles: Tile,
    *,
    step_keys: int,
    shares: int,
    min_keys: int,
    max_pieces: int,
    keys_per_token: int = 0,
) -> tuple[Tile, Split]:
    """Split each tile that holds more than one of `shares` equal shares of all the keys.

    That adds fewer than `shares` tiles, and numbers fewer than `2 * shares` pieces. A share is at
    least `min_keys`, and `keys_per_token` for each query of all the tiles, since a merge's time
    grows with those.
    """
    steps = _ceil_div(_keys(tiles), step_keys)
    least = jnp.maximum(min_keys, keys_per_token * tiles.tokens.sum())
    share = jnp.maximum(_ceil_div(steps.sum(), shares), _ceil_div(least, step_keys))
    counts = jnp.minimum(_ceil_div(steps, share), max_pieces)
    pieces = jnp.where(counts > 1, counts, 0)
    first_piece = jnp.cumsum(pieces) - pieces

    parent, nth, in_use = _expand(counts, len(counts) + shares - 1)
    whole = _take(tiles, parent)

    def boundary(n: Array) -> Array:
        return whole.kv_start + steps[parent] * n // jnp.maximum(counts[parent], 1) * step_keys

    cut = whole._replace(
        tokens=jnp.where(in_use, whole.tokens, 0),
        kv_start=boundary(nth),
        kv_end=jnp.minimum(boundary(nth + 1), whole.kv_end),
        piece=jnp.where(pieces[parent] > 0, first_piece[parent] + nth, WHOLE),
    )
    return cut, Split(tiles.first_token, tiles.tokens, first_piece, pieces)


def list_tiles(tiles: Tile) -> WorkList:
    """The heaviest come first, which leaves the light ones to even out the end."""
    return _ranked(tiles, _keys(tiles))


def list_splits(splits: Split) -> SplitList:
    most_tokens = jnp.where(splits.pieces > 0, splits.tokens, 0).max(keepdims=True)
    return SplitList(*_ranked(splits, splits.pieces), most_tokens)


def _tile(
    problem: Problem,
    kv_lens: Array,
    query_starts: Array,
    request: Array,
    offset: Array | int,
    tokens: Array,
) -> Tile:
    """The tile of `tokens` queries from `offset` in a request's, with every page that they see."""
    first_token = query_starts[request] + offset
    position = kv_lens[request] - (query_starts[request + 1] - first_token)
    kv_start = jnp.zeros_like(position)
    if problem.window is not None:
        oldest = jnp.maximum(position - problem.window + 1, 0)
        kv_start = oldest - oldest % problem.page_size
    kv_end = position + tokens if problem.causal else kv_lens[request]
    piece = jnp.full_like(position, WHOLE)
    return Tile(request, first_token, tokens, position, kv_start, kv_end, piece)


def _expand(counts: Array, capacity: int) -> tuple[Array, Array, Array]:
    """Give owner i `counts[i]` entries. For each: its owner, its rank there, whether it exists."""
    ends = jnp.cumsum(counts)
    entry = jnp.arange(capacity, dtype=jnp.int32)
    # A binary search would be a loop, which a CUDA graph can't hold.
    owner = jnp.searchsorted(ends, entry, side="right", method="compare_all")
    owner = jnp.minimum(owner, len(counts) - 1)
    return owner, entry - (ends - counts)[owner], entry < ends[-1]


def _ranked(rows: Tile | Split, weights: Array) -> WorkList:
    table = jnp.stack(rows, axis=1)[jnp.argsort(-weights)]
    return WorkList(table, jnp.sum(weights > 0, dtype=jnp.int32, keepdims=True))


def _keys(tiles: Tile) -> Array:
    return jnp.where(tiles.tokens > 0, tiles.kv_end - tiles.kv_start, 0)


def _take(tiles: Tile, indices: Array) -> Tile:
    return jax.tree.map(lambda column: column[indices], tiles)


def _ceil_div(a: Array, b: Array | int) -> Array:
    return (a + b - 1) // b
