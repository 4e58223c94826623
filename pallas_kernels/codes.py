"""Weights of 4 or 8 bits, packed into words, with a scale for each group. Plain JAX.

A word holds consecutive inputs of one output, the first in its lowest bits.

    Code          Value                   A group's entry
    uint4, uint8  (code - zero) * scale   int32: the scale as float32, with zero in its lowest byte
    fp8           e4m3(code) * scale      int32: the scale as float32
    fp4           e2m1(code) * scale      the scale as bfloat16
    compact4      (code - zero) * scale   uint8: 6 bits of `compact_scale` over 2 of `compact_zero`
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax

CODE_BITS = {"uint4": 4, "uint8": 8, "fp4": 4, "fp8": 8, "compact4": 4}
ENTRY_TYPES = dict.fromkeys(CODE_BITS, "int32") | {"fp4": "bfloat16", "compact4": "uint8"}
LEAST_ZERO = 6
ZERO_POINT = 0xFF


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """How to read a matrix of words. Its arrays have the matrix's first axes."""

    code: str = field(metadata={"static": True})
    size: int = field(metadata={"static": True})
    """How many consecutive inputs share an entry, if there is no `index`."""
    entries: Array  # [outputs, groups]
    index: Array | None = None  # int32[inputs]: each input's group
    balance: Array | None = None  # float32[inputs]: a factor of each input's weights


def pack_words(codes: Array, code: str) -> Array:
    """int32 `[..., words]`, from a code in each byte. The last word is padded."""
    bits = CODE_BITS[code]
    widths = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (32 // bits))]
    runs = jnp.pad(codes, widths).reshape(*codes.shape[:-1], -1, 32 // bits).astype(jnp.int32)
    return (runs << _shifts(runs.shape, bits)).sum(axis=-1)


def unpack_words(words: Array, code: str) -> Array:
    bits = CODE_BITS[code]
    shape = *words.shape, 32 // bits
    codes = (jnp.broadcast_to(words[..., None], shape) >> _shifts(shape, bits)) & (2**bits - 1)
    return codes.reshape(*words.shape[:-1], words.shape[-1] * shape[-1])


def dequantise(codes: Array, entries: Array, code: str) -> Array:
    """float32, from int32 codes and an entry for each."""
    if code == "fp4":
        return _small_float(codes, exponent_bits=2, fraction_bits=1) * entries.astype(jnp.float32)
    if code == "fp8":
        return _small_float(codes, exponent_bits=4, fraction_bits=3) * _as_float(entries)
    if code == "compact4":
        entries = entries.astype(jnp.int32)
        return (codes.astype(jnp.float32) - compact_zero(entries & 3)) * compact_scale(entries >> 2)
    return (codes - (entries & ZERO_POINT)).astype(jnp.float32) * _as_float(entries & ~ZERO_POINT)


def compact_scale(level: Array) -> Array:
    """From 1 to 15.5: a float with 2 bits of exponent and 4 of fraction."""
    return _as_float((level << 19) + (127 << 23))


def compact_zero(level: Array) -> Array:
    """From 6 to 9. With fractions the squared error is less, but a model needs its exact zeros."""
    return (level + LEAST_ZERO).astype(jnp.float32)


def _small_float(codes: Array, exponent_bits: int, fraction_bits: int) -> Array:
    """From its bits, since most cards have no instruction for it."""
    sign, bias = 2 ** (exponent_bits + fraction_bits), 2 ** (exponent_bits - 1) - 1
    magnitude = codes & (sign - 1)
    normal = _as_float((magnitude << (23 - fraction_bits)) + ((127 - bias) << 23))
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits)
    value = jnp.where(magnitude < 2**fraction_bits, subnormal, normal)
    return jnp.where(codes >= sign, -value, value)


def _shifts(shape: tuple[int, ...], bits: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) * bits


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
