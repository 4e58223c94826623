"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.cache.spec import PagedKV
from jaxserve.layers.parameter import Loader, Parameter, Weighted
from jaxserve.layers.residual import AXIS, Residual
from jaxserve.layers.sums import sum_in_order


class RMSNorm(Weighted):
    """Divides each vector by its root mean square, and multiplies it by `offset + scale`.

    Args:
        name: the scale's key in `llm.params`.
        module: its module on the Hub, such as `input_layernorm`.
        size: the length of a vector.
        epsilon: added to the mean square.
        offset: 1 for a model that stores its scales less one.
    """

    def __init__(
        self, name: str, module: str, size: int, epsilon: float, offset: float = 0
    ) -> None:
        self.parameters = (Parameter(name, f"{module}.weight", (size,)),)
        self.epsilon, self.offset = epsilon, offset

    def load(self, arrays: list[Array], loader: Loader) -> None:
        self.ops, self.scale = loader.ops, nnx.Param(arrays[0])

    def arrays(self) -> tuple[Array, ...]:
        return (self.scale[...],)

    @jax.named_scope("norm")
    def __call__(self, x: Array, live: Array) -> Array:
        return self.ops.rms_norm(x, self.scale[...], self.epsilon, live, self.offset)

    @jax.named_scope("norm")
    def add(self, x: Residual, live: Array) -> tuple[Array, Array]:
        """The stream with what was pending added, and the norm of that."""
        if x.pending is None:
            return x.stream, self(x.stream, live)
        scale = self.scale[...]
        return self.ops.add_rms_norm(x.stream, x.pending, scale, self.epsilon, live, self.offset)

    def of_heads(self, x: Array, live: Array) -> Array:
        """For `[T, heads * D]`: each run of the scale's length is normalised on its own."""
        size = len(self.scale[...])
        return self(x.reshape(-1, size), live * (x.shape[1] // size)).reshape(x.shape)


class UnscaledNorm(RMSNorm):
    """One with no parameter."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.parameters, self.size, self.epsilon, self.offset = (), size, epsilon, 0

    def load(self, arrays: list[Array], loader: Loader) -> None:
        self.ops = loader.ops

    def arrays(self) -> tuple[Array, ...]:
        return ()

    def of_heads(self, x: Array, live: Array) -> Array:
        ones, count = jnp.ones(self.size, x.dtype), live * (x.shape[1] // self.size)
        return self.ops.rms_norm(x.reshape(-1, self.size), ones, self.epsilon, count).reshape(
            x.shape
        )


class ProjectionNorm(RMSNorm):
    """One over all the heads of a projection together, which may lie on several devices."""

    def __init__(self, name: str, module: str, heads: int, head_dim: int, epsilon: float) -> None:
        shape = (heads * head_dim,)
        self.parameters = (Parameter(name, f"{module}.weight", shape, split=-1, heads=heads),)
        self.epsilon, self.offset = epsilon, 0

    def load(self, arrays: list[Array], loader: Loader) -> None:
        super().load(arrays, loader)
        self.num_shards = loader.num_shards

    def of_heads(self, x: Array, live: Array) -> Array:
        if self.num_shards == 1:
            return self(x, live)
        # Heads that are repeated are all repeated equally, which leaves the mean as it is.
        wide = x.astype(jnp.float32)
        mean_square = lax.pmean(sum_in_order(wide * wide) / x.shape[1], AXIS)
        unit = wide * lax.rsqrt(mean_square + self.epsilon)[:, None]
        return (unit * self.scale[...].astype(jnp.float32)[None]).astype(x.dtype)


def projection_norms(cache: PagedKV, epsilon: float) -> tuple[RMSNorm, RMSNorm]:
    """For an attention's queries and keys."""
    return (
        ProjectionNorm(
            "query_norm", "self_attn.q_norm", cache.query_heads, cache.head_dim, epsilon
        ),
        ProjectionNorm("key_norm", "self_attn.k_norm", cache.kv_heads, cache.head_dim, epsilon),
    )


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Of float32 `[T, H]`."""
    centred = x - x.mean(axis=1, keepdims=True)
    factor = lax.rsqrt(jnp.square(centred).mean(axis=1, keepdims=True) + epsilon)
    return centred * factor * scale.astype(jnp.float32)[None] + bias.astype(jnp.float32)[None]
