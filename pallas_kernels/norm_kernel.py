"""The residual add and the RMS norm after it, on Pallas's Triton backend: one block a token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton


@partial(jax.jit, static_argnums=(3, 4, 5))
def add_norm(
    stream: Array, update: Array, scale: Array, epsilon: float, offset: float, interpret: bool
) -> tuple[Array, Array]:
    return pl.pallas_call(
        partial(_kernel, epsilon, offset),
        out_shape=(
            ShapeDtypeStruct(stream.shape, jnp.float32),
            ShapeDtypeStruct(stream.shape, scale.dtype),
        ),
        grid=(len(stream),),
        compiler_params=pltriton.CompilerParams(num_warps=8),
        interpret=interpret,
        name="triton_add_norm",
    )(stream, update, scale)


def _kernel(
    epsilon: float, offset: float, stream: Any, update: Any, scale: Any, sums: Any, normed: Any
) -> None:
    token, width = pl.program_id(0), stream.shape[1]
    column = jnp.arange(pl.next_power_of_2(width))
    is_inside = column < width

    def load(row: Any) -> Array:
        return pltriton.load(row, mask=is_inside, other=0.0).astype(jnp.float32)

    x = load(stream.at[token, column]) + load(update.at[token, column])
    unit = x * lax.rsqrt((x * x).sum() / width + epsilon)
    scaled = unit * (offset + load(scale.at[column]))
    pltriton.store(sums.at[token, column], x, mask=is_inside)
    pltriton.store(normed.at[token, column], scaled.astype(normed.dtype), mask=is_inside)
