"""Matrices as the panels that the kernels read, described in kernels/block.h."""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import Array

PANEL = 64


def bits(matrix: Array) -> Array:
    """Of its bfloat16. XLA moves integers as they are, but narrow floats by way of float32."""
    return matrix.astype(jnp.bfloat16).view(jnp.uint16)


def fuse_outputs(parts: Sequence[Array], gated: bool) -> Array:
    """From `[outputs, ...]` each to `[panels, PANEL, ...]`."""
    if gated:
        return jnp.concatenate([in_runs(part, PANEL // 2) for part in parts], axis=1)
    return jnp.concatenate([in_runs(part, PANEL) for part in parts])


def panels_shape(outputs: Sequence[int], inputs: int, gated: bool) -> tuple[int, ...]:
    """That of `pair_inputs(fuse_outputs(...))`."""
    if gated and len(outputs) != 2:
        raise ValueError(f"a gated weight has two matrices, not {len(outputs)}")
    panels = -(-outputs[0] // (PANEL // 2)) if gated else sum(-(-own // PANEL) for own in outputs)
    return panels, -(-inputs // 2), PANEL, 2


def split_outputs(fused: Array, outputs: Sequence[int], gated: bool) -> list[Array]:
    """Undoes `fuse_outputs`."""
    if gated:
        parts = jnp.split(fused, 2, axis=1)
    else:
        parts = jnp.split(fused, list(accumulate(-(-size // PANEL) for size in outputs[:-1])))
    flat = (part.reshape(-1, *part.shape[2:]) for part in parts)
    return [part[:size] for part, size in zip(flat, outputs, strict=True)]


def in_runs(array: Array, length: int) -> Array:
    """Splits the first axis into runs of this length."""
    return padded(array, 0, length).reshape(-1, length, *array.shape[1:])


def pair_inputs(panels: Array) -> Array:
    """From `[panels, columns, inputs]` to `[panels, inputs / 2, columns, 2]`."""
    return padded(panels, 2, 2).reshape(*panels.shape[:2], -1, 2).swapaxes(1, 2)


def unpair_inputs(panels: Array, inputs: int) -> Array:
    return panels.swapaxes(1, 2).reshape(len(panels), panels.shape[2], -1)[..., :inputs]


def padded(array: Array, axis: int, multiple: int) -> Array:
    """With zeros at the end of this axis."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths) if widths[axis][1] else array
