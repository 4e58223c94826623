"""A byte for each weight, and a float32 scale for each output. Activations are never rounded."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.formats.base import WeightFormat, product
from jaxserve.ops.quantize import to_int8


class Int8(WeightFormat):
    def encode(self, matrix: Array, across: str | None) -> tuple[Array, Array]:
        return to_int8(matrix, across)

    def decode(self, data: Array, scales: Array | None) -> Array:
        assert scales is not None
        return data.astype(jnp.float32) * scales[..., None]

    def stored_bytes(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        return math.prod(shape) + 4 * math.prod(shape[:-1])

    def multiply(
        self, x: Array, data: Array, scales: Array | None, dtype: DTypeLike, result: DTypeLike
    ) -> Array:
        """Codes are exact in any float type, so the scales come after the sum."""
        assert scales is not None
        unscaled = product("ti,oi->to", x, data.astype(dtype), jnp.float32)
        return (unscaled * scales[None]).astype(result)


INT8 = Int8()
