"""Codes of 4 or 8 bits, with a scale for each group of inputs, and another for each output.

Every quantised checkpoint comes down to this, or to `INT8`. `pallas_kernels.codes` has the codes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.formats.base import WeightFormat, product
from jaxserve.ops.formats.compact import input_balance, to_compact
from jaxserve.ops.formats.int8 import INT8
from jaxserve.ops.quantize import FP8, row_peaks, to_fp8
from pallas_kernels.codes import (
    CODE_BITS,
    ENTRY_TYPES,
    ZERO_POINT,
    Groups,
    dequantise,
    pack_words,
    unpack_words,
)

WHOLE_ROW = 2**30
"""The size of a group that has all of an output's inputs."""


class GroupScales(NamedTuple):
    rows: Array  # float32[outputs]
    groups: Groups


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantised:
    """A matrix, or a stack of them, before a backend packs it. Arrays are NumPy's or JAX's."""

    format: WeightFormat = field(metadata={"static": True})
    codes: Any  # [outputs, inputs], a byte each
    scales: Any  # float32[outputs, 1]
    entries: Any = None  # [outputs, groups], unless the format is INT8
    index: Any = None  # int32[1, inputs]: each input's group, where those aren't consecutive
    dtype: np.dtype = field(default=np.dtype(np.float32), metadata={"static": True})
    """Of its products."""
    balance: Any = None  # float32[inputs], as `Groups` has it

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    def with_outputs(self, change: Callable[..., Any], *others: "Quantised") -> "Quantised":
        """Changes each array that has an axis of outputs. `others` must share the rest."""
        bare = (replace(own, index=None, balance=None) for own in (self, *others))
        return replace(jax.tree.map(change, *bare), index=self.index, balance=self.balance)

    def packed(self) -> tuple[Array, Any]:
        """Its format's data and scales."""
        if not isinstance(self.format, Grouped):
            return self.codes, self.scales[..., 0]
        index = None if self.index is None else self.index[..., 0, :]
        groups = Groups(self.format.code, self.format.size, self.entries, index, self.balance)
        return pack_words(self.codes, groups.code), GroupScales(self.scales[..., 0], groups)

    def dequantised(self) -> Array:
        def one(own: Quantised) -> Array:
            return own.format.decode(*own.packed())[..., : own.codes.shape[-1]]

        return jax.vmap(one)(self) if self.ndim == 3 else one(self)


@dataclass(frozen=True)
class Grouped(WeightFormat):
    code: str
    size: int = WHOLE_ROW
    is_indexed: bool = False
    """Whether a group's inputs lie anywhere, as under GPTQ's activation order."""

    @property
    def for_tables(self) -> WeightFormat:
        return INT8 if self == INT4 else self

    def round(self, matrix: Array, across: str | None = None) -> Quantised:
        if self == FP8_ROWS:
            x = matrix.astype(jnp.float32)
            scales = _or_one(row_peaks(x, across)[:, None] / float(jnp.finfo(FP8).max))
            codes = to_fp8(x / scales).view(jnp.uint8)
            entries = jnp.ones_like(scales).view(jnp.int32)
            return Quantised(self, codes, scales, entries, dtype=matrix.dtype)
        if self == INT4:
            balance = input_balance(matrix)
            arrays = to_compact(matrix, balance, self.size)
            return Quantised(self, *arrays, dtype=matrix.dtype, balance=balance)
        raise ValueError(f"only a checkpoint can supply {self}")

    def encode(self, matrix: Array, across: str | None) -> tuple[Array, GroupScales]:
        return self.round(matrix, across).packed()

    def decode(self, data: Array, scales: GroupScales) -> Array:
        return _unscaled(data, scales.groups) * scales.rows[..., None]

    def stored_bytes(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        *stack, outputs, inputs = shape
        words, groups = -(-inputs * CODE_BITS[self.code] // 32), -(-inputs // self.size)
        row = 4 * words + groups * jnp.dtype(ENTRY_TYPES[self.code]).itemsize + 4
        return math.prod(stack) * (outputs * row + 4 * inputs * (self.is_indexed + (self == INT4)))

    def multiply(
        self, x: Array, data: Array, scales: GroupScales, dtype: DTypeLike, result: DTypeLike
    ) -> Array:
        matrix = _unscaled(data, scales.groups)[:, : x.shape[1]].astype(dtype)
        return (product("ti,oi->to", x, matrix, jnp.float32) * scales.rows[None]).astype(result)


FP8_ROWS, INT4 = Grouped("fp8"), Grouped("compact4", 32)


def fuse(matrices: Sequence[Quantised], join: Callable[[Sequence[Array]], Array]) -> Quantised:
    """Matrices of one format that share an input."""
    return matrices[0].with_outputs(lambda *arrays: join(arrays), *matrices[1:])


def integer_entries(scales: Any, zeros: Any) -> Any:
    """A float32 scale loses its last 8 bits, and a narrower one none."""
    return (scales.astype(np.float32).view(np.int32) & ~ZERO_POINT) | zeros.astype(np.int32)


def input_groups(groups: Groups, inputs: int) -> Array:
    """The group of each input. Those past the matrix's end get any."""
    if groups.index is None:
        return jnp.minimum(jnp.arange(inputs) // groups.size, groups.entries.shape[-1] - 1)
    return jnp.pad(groups.index, (0, inputs - len(groups.index)))


def _unscaled(words: Array, groups: Groups) -> Array:
    """With the last word's padding."""
    codes = unpack_words(words, groups.code)
    entries = jnp.take(groups.entries, input_groups(groups, codes.shape[-1]), -1, mode="clip")
    values = dequantise(codes, entries, groups.code)
    if groups.balance is None:
        return values
    balance = jnp.pad(groups.balance, (0, codes.shape[-1] - len(groups.balance)))
    return values * jnp.broadcast_to(balance, values.shape)


def _or_one(scales: Array) -> Array:
    return jnp.where(scales == 0, 1, scales)
