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
    size = len(is_chosen)
    group, count = min(GROUP_ROWS, size), is_chosen.sum(dtype=jnp.int32)
    seen = jnp.cumsum(is_chosen, dtype=jnp.int32)

    def replace_group(nth: Array, results: T) -> T:
        ranks = nth * group + jnp.arange(group)
        rows = (seen[None] <= ranks[:, None]).sum(axis=1)  # `size` for those past the last.
        computed = compute(jnp.minimum(rows, size - 1), jnp.minimum(count - nth * group, group))
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), results, computed)

    return lax.fori_loop(0, (count + group - 1) // group, replace_group, results)
