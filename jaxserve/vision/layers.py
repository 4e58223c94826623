"""The parts of towers, in plain XLA. Streams are float32, and products take the weights' type."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.layers.linear import Vectors
from jaxserve.layers.norm import layer_norm
from jaxserve.layers.parameter import Parameter
from jaxserve.ops.formats import base as formats

QUERIES_AT_ONCE = 512


def product(spelling: str, left: Array, right: Array) -> Array:
    """An `einsum` in float32, of operands in the type of the second."""
    return formats.product(spelling, left, right, jnp.float32)


class Dense(Vectors):
    """`x @ weight.T + bias`. With several axes of `inputs`, as a convolution has, `x` is flat."""

    def __init__(self, module: str, outputs: int, *inputs: int, has_bias: bool = True) -> None:
        weight = Parameter(f"{module}.weight", f"{module}.weight", (outputs, *inputs))
        bias = Parameter(f"{module}.bias", f"{module}.bias", (outputs,))
        super().__init__(*((weight, bias) if has_bias else (weight,)))

    @property
    def dtype(self) -> jnp.dtype:
        return self.arrays()[0].dtype

    def __call__(self, x: Array) -> Array:
        weight, *bias = self.arrays()
        result = product("ti,oi->to", x, weight.reshape(len(weight), -1))
        return result + bias[0].astype(jnp.float32)[None] if bias else result


class LayerNorm(Vectors):
    def __init__(self, module: str, size: int, epsilon: float) -> None:
        names = f"{module}.weight", f"{module}.bias"
        super().__init__(*(Parameter(name, name, (size,)) for name in names))
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        scale, bias = self.arrays()
        return layer_norm(x, scale, bias, self.epsilon)


def attend(queries: Array, keys: Array, values: Array) -> Array:
    """Every patch sees them all. Each is `[patches, heads, D]`."""

    def of_patch(keys: Array, values: Array, query: Array) -> Array:
        scores = product("d,kd->k", query, keys) * len(query) ** -0.5
        return product("k,kd->d", jax.nn.softmax(scores), values)

    def of_head(own: list[Array]) -> Array:  # One head's scores stay in a CPU's cache.
        at_once = min(QUERIES_AT_ONCE, len(queries))
        return lax.map(partial(of_patch, own[1], own[2]), own[0], batch_size=at_once)

    return lax.map(of_head, [own.swapaxes(0, 1) for own in (queries, keys, values)]).swapaxes(0, 1)


def working_bytes(patches: int, width: int, mlp_size: int, heads: int) -> int:
    """An upper bound for one block."""
    return 4 * patches * (8 * width + 3 * mlp_size + 3 * heads * min(QUERIES_AT_ONCE, patches))
