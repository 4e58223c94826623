"""Rows times quantised or bfloat16 matrices, on Pallas's Triton backend.

Codes are widened in registers, but for FP8 on a card that multiplies in it.
"""

import math
from functools import partial
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.codes import CODE_BITS, Groups, dequantise, unpack_words
from pallas_kernels.fp8_dot import fp8_dot
from pallas_kernels.fp8_terms import FP8, LOW_WEIGHT, Terms, split

_ENOUGH_BLOCKS = 256  # About two for each multiprocessor.
_STAGES = 3
_STAGE_BYTES = 32 * 1024  # Three fit in the 99 KiB of the cards that have least shared memory.
_BAND = 8  # Blocks of rows that cross the matrix together, and so share it in the cache.
# The tensor cores take FP8 32 inputs at a time. Hopper's sum it coarsely, so sums are kept short.
_LEAST_FP8_STEP, _MOST_FP8_STEP = 32, 128


class Block(NamedTuple):
    """The part of the result that one block computes, and the inputs that it takes in a step."""

    rows: int
    outputs: int
    inputs: int

    @classmethod
    def choose(cls, tiles: Array, weights: Array) -> Self:
        """Large squares for a prefill; narrow strips for a decode, so that the whole card reads."""
        (count, height, inputs), all_outputs = tiles.shape, weights.shape[1]
        rows = _power_of_2(height, most=128)
        row_blocks, outputs = count * pl.cdiv(height, rows), 128
        while outputs > 32 and row_blocks * pl.cdiv(all_outputs, outputs) < _ENOUGH_BLOCKS:
            outputs //= 2
        step = _power_of_2(inputs, most=256)
        while step * (rows * tiles.itemsize + outputs * weights.itemsize) > _STAGE_BYTES:
            step //= 2
        return cls(rows, outputs, step)

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.outputs >= 128 * 128 else 4


@partial(jax.jit, static_argnums=(6, 7, 8))
def multiply(
    tiles: Array,
    weights: Array,
    scales: Array | None,
    groups: Groups | None,
    experts: Array,
    used: Array,
    dtype: jnp.dtype,
    has_fp8: bool,
    interpret: bool,
) -> Array:
    (count, height, _), outputs = tiles.shape, weights.shape[1]
    block = Block.choose(tiles, weights)
    rows: Array | Terms = tiles
    if has_fp8 and (step := _fp8_step(groups, block)):
        block, rows = block._replace(inputs=step), split(tiles)
    row_blocks = count * pl.cdiv(height, block.rows)
    band = min(_BAND, row_blocks)
    return pl.pallas_call(
        partial(_kernel, block, band),
        out_shape=jax.ShapeDtypeStruct((count, height, outputs), dtype),
        grid=(band * pl.cdiv(outputs, block.outputs) * pl.cdiv(row_blocks, band),),
        compiler_params=pltriton.CompilerParams(num_warps=block.warps, num_stages=_STAGES),
        interpret=interpret,
        name="triton_matmul",
    )(rows, weights, scales, groups, experts, jnp.minimum(used, count).reshape(1))


def _fp8_step(groups: Groups | None, block: Block) -> int | None:
    """How many inputs to multiply in FP8 at a time, all of one group. None if there are too few."""
    if groups is None or groups.code != "fp8" or groups.index is not None:
        return None
    if groups.balance is not None:
        return None
    step = min(block.inputs, _MOST_FP8_STEP)
    if groups.entries.shape[2] > 1:
        step = math.gcd(step, groups.size)
    return step if step >= _LEAST_FP8_STEP else None


def _kernel(
    block: Block,
    band: int,
    tiles: Any,
    weights: Any,
    scales: Any,
    groups: Groups | None,
    experts: Any,
    used: Any,
    out: Any,
) -> None:
    in_fp8 = isinstance(tiles, Terms)
    height, inputs = jax.tree.leaves(tiles)[0].shape[1:]
    outputs = weights.shape[1]
    index, strips = pl.program_id(0), pl.cdiv(outputs, block.outputs)
    row_block = index // (band * strips) * band + index % band
    tile, nth = divmod(row_block, pl.cdiv(height, block.rows))
    row = _Span.of(nth, block.rows, height)
    output = _Span.of(index // band % strips, block.outputs, outputs)

    @pl.when(tile < used[0])
    def _() -> None:
        expert = experts[tile]

        # The weights stand on the left, the only side that Hopper takes from registers.
        def step(nth: Array, total: Array) -> Array:
            column = _Span.of(nth, block.inputs, inputs)
            if groups:
                left = _decode(weights, groups, expert, output, nth, column).astype(tiles.dtype)
            else:
                left = _load(weights, expert, output, column).astype(tiles.dtype)
            right = _load(tiles, tile, row, column)
            return total + jnp.dot(left, right.T, preferred_element_type=jnp.float32)

        def fp8_step(nth: Array, total: Array) -> Array:
            assert groups
            column = _Span.of(nth, block.inputs, inputs)
            codes = _load_codes(weights, groups, expert, output, nth, column)
            left = lax.bitcast_convert_type(codes.astype(jnp.uint8), FP8)
            high, low = (
                fp8_dot(left, _load(term, tile, row, column).T) for term in (tiles.high, tiles.low)
            )
            group = lax.div(nth * block.inputs, groups.size)
            entries = groups.entries[expert, jnp.minimum(output.indices, outputs - 1), group]
            factors = lax.bitcast_convert_type(entries, jnp.float32)
            return total + (high + low * LOW_WEIGHT) * factors[:, None]

        nothing = jnp.zeros((block.outputs, block.rows), jnp.float32)
        steps = pl.cdiv(inputs, block.inputs)
        total = lax.fori_loop(0, steps, fp8_step if in_fp8 else step, nothing)
        if in_fp8:
            total *= tiles.scales[tile, jnp.minimum(row.indices, height - 1)][None, :]
        if scales is not None:
            total *= scales[expert, jnp.minimum(output.indices, outputs - 1)][:, None]
        target, inside = _window(out, tile, row, output)
        pltriton.store(target, total.T.astype(out.dtype), mask=inside)


class _Span(NamedTuple):
    """The nth run of `size` indices along an axis, which it may overhang."""

    indices: Array
    inside: Array

    @classmethod
    def of(cls, nth: Array, size: int, length: int) -> Self:
        indices = nth * size + jnp.arange(size)
        return cls(indices, indices < length if length % size else jnp.full(size, True))


def _window(stack: Any, matrix: Array, rows: _Span, columns: _Span) -> tuple[Any, Array]:
    """Part of one matrix of a stack, and which of its elements exist."""
    window = stack.at[matrix, rows.indices[:, None], columns.indices[None, :]]
    return window, rows.inside[:, None] & columns.inside[None, :]


def _load(stack: Any, matrix: Array, rows: _Span, columns: _Span) -> Array:
    window, inside = _window(stack, matrix, rows, columns)
    return pltriton.load(window, mask=inside, other=0.0 if stack.dtype == FP8 else 0)


def _load_codes(
    words: Any, groups: Groups, matrix: Array, rows: _Span, step: Array, columns: _Span
) -> Array:
    own = _Span.of(step, len(columns.indices) * CODE_BITS[groups.code] // 32, words.shape[2])
    return unpack_words(_load(words, matrix, rows, own), groups.code)


def _decode(
    words: Any, groups: Groups, matrix: Array, rows: _Span, step: Array, columns: _Span
) -> Array:
    """The weights of that step. Each word is loaded once, and each entry once for a run."""
    width = len(columns.indices)
    codes = _load_codes(words, groups, matrix, rows, step, columns)
    if groups.index is None:
        run = math.gcd(groups.size, width)
        which = lax.div(step * width + jnp.arange(width // run) * run, groups.size)
    else:
        run, index = 1, cast(Any, groups.index).at[matrix, columns.indices]
        which = pltriton.load(index, mask=columns.inside, other=0)
    entries = _load(groups.entries, matrix, rows, _Span(which, which < groups.entries.shape[2]))
    entries = jnp.broadcast_to(entries[:, :, None], (*entries.shape, run)).reshape(codes.shape)
    values = dequantise(codes, entries, groups.code)
    if groups.balance is None:
        return values
    balance = cast(Any, groups.balance).at[matrix, columns.indices]
    return values * pltriton.load(balance, mask=columns.inside, other=0)[None, :]


def _power_of_2(size: int, most: int) -> int:
    """The tensor cores take no side under 16."""
    return min(max(pl.next_power_of_2(size), 16), most)
