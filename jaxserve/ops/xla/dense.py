"""The dense layers in plain XLA. They are differentiable, and compute padding rows too."""

from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.interface import PackedWeight


@dataclass(frozen=True)
class XlaDense:
    float32_products: bool = True
    """The CPU converts bfloat16 weights on every step without this; a GPU moves more with it."""
    name: str = "xla"

    def pack(self, *matrices: Array, gated: bool = False) -> PackedWeight:
        outputs = tuple(len(matrix) for matrix in matrices)
        return PackedWeight(jnp.concatenate(matrices), outputs, matrices[0].shape[1], gated)

    def unpack(self, weight: PackedWeight) -> tuple[Array, ...]:
        return _split(weight.data, weight, axis=0)

    def embed(self, token_ids: Array, weight: PackedWeight) -> Array:
        return weight.data[token_ids].astype(jnp.float32)

    def rms_norm(self, x: Array, scale: Array, epsilon: float, live: Array) -> Array:
        x = x.astype(jnp.float32)
        normed = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
        return (normed * scale.astype(jnp.float32)[None]).astype(scale.dtype)

    def rotate(self, x: Array, cos: Array, sin: Array, live: Array) -> Array:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        halves = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(halves, axis=-1).astype(x.dtype)

    def linear(self, x: Array, weight: PackedWeight, live: Array) -> tuple[Array, ...]:
        return _split(_matmul(x, weight, self.float32_products), weight, axis=1)

    def gated_linear(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        gate, up = (part.astype(jnp.float32) for part in self.linear(x, weight, live))
        return (jax.nn.silu(gate) * up).astype(weight.data.dtype)

    def add_linear(self, residual: Array, x: Array, weight: PackedWeight, live: Array) -> Array:
        return residual + _matmul(x, weight, self.float32_products).astype(jnp.float32)

    def logits(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        return _matmul(x, weight, float32_result=True)


def _matmul(x: Array, weight: PackedWeight, float32_result: bool) -> Array:
    dtype = weight.data.dtype
    return lax.dot_general(
        x.astype(dtype),
        weight.data,
        (((1,), (1,)), ((), ())),
        # A GPU's default for float32 is TF32, which keeps 10 bits.
        precision=lax.Precision.HIGHEST if dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32 if float32_result else dtype,
    )


def _split(fused: Array, weight: PackedWeight, axis: int) -> tuple[Array, ...]:
    return tuple(jnp.split(fused, list(accumulate(weight.outputs[:-1])), axis=axis))
