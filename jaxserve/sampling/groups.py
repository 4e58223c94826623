"""Work that only some rows of logits need, at a cost in time and memory that follows those rows."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

GROUP_ROWS = 32


def replace_rows(results: T, is_chosen: Array, compute: Callable[[Array, Array], T]) -> T:
    """Replaces the chosen rows of each array in `results`, a group of rows at a time.

    `compute(rows, live)` gives the results for a group, of whose `rows` the first `live` count.
    """

    def replace_group(results: T, rows: Array, live: Array) -> T:
        computed = compute(jnp.minimum(rows, len(is_chosen) - 1), live)
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), results, computed)

    return fold_groups(results, is_chosen, replace_group)


def fold_groups(carry: T, is_chosen: Array, step: Callable[[T, Array, Array], T]) -> T:
    """Calls `step(carry, rows, live)` for each group. Past `live`, the rows are out of range."""
    group, count = min(GROUP_ROWS, len(is_chosen)), is_chosen.sum(dtype=jnp.int32)
    seen = jnp.cumsum(is_chosen, dtype=jnp.int32)

    def take_group(nth: Array, carry: T) -> T:
        ranks = nth * group + jnp.arange(group)
        rows = (seen[None] <= ranks[:, None]).sum(axis=1)
        return step(carry, rows, jnp.minimum(count - nth * group, group))

    return lax.fori_loop(0, (count + group - 1) // group, take_group, carry)
