"""The cut-off of min-p, top-k and top-p, on Pallas's Triton backend: one block a row.

One pass over a row keeps its likeliest few thousand logits in registers. The cut-off is then found
bit by bit, by weighing the logits that reach each guess. The kept ones settle nearly every guess
for a peaked row. Where they don't, the whole row is weighed again, so a flat row is slower but as
exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

T = TypeVar("T")
Weigh = Callable[[Array], Array]
"""What each of some logits counts for: 1 for top-k, and its probability mass for top-p."""

_LANES = 1024  # Token t belongs to lane t % _LANES.
_DEPTH = 8  # The logits that each lane keeps.
_LOADS_PER_STEP = 4  # They are in flight together.
_LOWEST_CODE = -(2**31)


@partial(jax.jit, static_argnums=6)
def find_cutoffs(
    logits: Array,
    temperature: Array,
    min_p: Array,
    top_k: Array,
    top_p: Array,
    live: Array,
    interpret: bool,
) -> Array:
    return pl.pallas_call(
        _kernel,
        out_shape=ShapeDtypeStruct(temperature.shape, jnp.float32),
        grid=(len(logits),),
        compiler_params=pltriton.CompilerParams(num_warps=8),
        interpret=interpret,
        name="triton_cutoff",
    )(logits, temperature, min_p, top_k, top_p, live.reshape(1))


def _kernel(
    logits: Any, temperatures: Any, min_ps: Any, top_ks: Any, top_ps: Any, live: Any, cutoffs: Any
) -> None:
    index = pl.program_id(0)
    temperature, min_p = temperatures[index], min_ps[index]
    top_k, top_p = top_ks[index], top_ps[index]

    def search() -> Array:
        row = _Row.read(logits, index)
        best = row.kept[0].max()

        def by_top_k(cutoff: Array) -> Array:
            count = jnp.minimum(top_k, logits.shape[1]).astype(jnp.float32)
            return _higher(cutoff, row.highest_reaching(jnp.ones_like, count))

        def by_top_p(cutoff: Array) -> Array:
            def mass(values: Array) -> Array:
                return jnp.where(values >= cutoff, jnp.exp((values - best) / temperature), 0.0)

            total = row.weight_from(_encode(cutoff), mass, enough=jnp.float32(jnp.inf))
            # The best token's mass is 1, so asking for at least that always keeps it.
            return _higher(cutoff, row.highest_reaching(mass, jnp.maximum(top_p * total, 1.0)))

        cutoff = best + temperature * jnp.log(min_p)
        cutoff = lax.cond(top_k > 0, by_top_k, lambda same: same, cutoff)
        return lax.cond(top_p < 1, by_top_p, lambda same: same, cutoff)

    is_cut = (index < live[0]) & (temperature > 0) & ((min_p > 0) | (top_k > 0) | (top_p < 1))
    # The minimum is -inf: Pallas can lower no branch that gives a constant.
    cutoffs[index] = lax.cond(is_cut, search, lambda: jnp.minimum(top_p, -jnp.inf))


class _Row(NamedTuple):
    logits: Any
    number: Array
    kept: tuple[Array, ...]
    """Each lane's highest logits, from the highest down."""
    best_dropped: Array
    """The code of the highest logit that was not kept."""

    @staticmethod
    def read(logits: Any, number: Array) -> "_Row":
        def insert(ranked: tuple[Array, ...], new: Array) -> tuple[Array, ...]:
            merged = []
            for old in ranked:
                merged.append(jnp.maximum(old, new))
                new = jnp.minimum(old, new)
            return tuple(merged)

        nothing = (_DEPTH + 1) * (jnp.full(_LANES, -jnp.inf, jnp.float32),)
        *kept, dropped = _fold(logits, number, insert, nothing)
        return _Row(logits, number, tuple(kept), _encode(dropped.max()))

    def weight_from(self, code: Array, weigh: Weigh, enough: Array) -> Array:
        """Of the logits from `code` up. It may stop short once that is `enough`."""

        def add(weights: Array, values: Array) -> Array:
            return weights + jnp.where(_encode(values) >= code, weigh(values), 0.0)

        weights = zeros = jnp.zeros(_LANES, jnp.float32)
        for values in self.kept:
            weights = add(weights, values)
        of_kept = weights.sum()
        is_settled = (code > self.best_dropped) | (of_kept >= enough)
        return lax.cond(
            is_settled, lambda: of_kept, lambda: _fold(self.logits, self.number, add, zeros).sum()
        )

    def highest_reaching(self, weigh: Weigh, target: Array) -> Array:
        """The highest t such that the logits from t up weigh at least `target`."""

        def refine(step: Array, code: Array) -> Array:
            guess = code + (jnp.int32(1) << (31 - step))  # The first wraps round to 0.
            return jnp.where(self.weight_from(guess, weigh, target) >= target, guess, code)

        return _decode(lax.fori_loop(0, 32, refine, jnp.int32(_LOWEST_CODE)))


def _fold(logits: Any, row: Array, absorb: Callable[[T, Array], T], start: T) -> T:
    """Passes over a row, a logit to a lane at a time. Those past its end are -inf."""
    vocab_size = logits.shape[1]

    def step(index: Array, state: T) -> T:
        for nth in range(_LOADS_PER_STEP):
            ids = (index * _LOADS_PER_STEP + nth) * _LANES + jnp.arange(_LANES)
            values = pltriton.load(logits.at[row, ids], mask=ids < vocab_size, other=-jnp.inf)
            state = absorb(state, values)
        return state

    return lax.fori_loop(0, pl.cdiv(vocab_size, _LOADS_PER_STEP * _LANES), step, start)


def _higher(cutoff: Array, other: Array) -> Array:
    """`other` is NaN where no value reaches its target."""
    return jnp.where(other > cutoff, other, cutoff)


def _encode(values: Array) -> Array:
    """To integers that are in the floats' order."""
    return _flip_negatives(lax.bitcast_convert_type(values, jnp.int32))


def _decode(codes: Array) -> Array:
    return lax.bitcast_convert_type(_flip_negatives(codes), jnp.float32)


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
