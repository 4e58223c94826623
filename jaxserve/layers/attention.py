"""Grouped-query attention with RoPE."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.cache.spec import PagedKV
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Biases, Linear, column_parallel, row_parallel
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.parameter import Parameter
from jaxserve.layers.residual import Update
from jaxserve.layers.rope import Rope
from jaxserve.ops.interface import LayerKV
from jaxserve.ops.rotary import Rotary


class Attention(nnx.Module):
    """A block's mixer of tokens.

    Args:
        width: that of the residual stream.
        cache: its heads and window, which are also what it keeps between steps.
        rope: rotates the queries and keys.
        scale: the factor of the scores. By default, one over the root of a head's size.
        has_bias: whether the queries, keys and values have biases.
        head_norms: applied to each head of the queries, and of the keys, before RoPE.
        input_size: the width of what it reads, if not the stream's.
    """

    def __init__(
        self,
        width: int,
        cache: PagedKV,
        rope: Rope,
        *,
        scale: float | None = None,
        has_bias: bool = False,
        head_norms: tuple[RMSNorm, ...] = (),
        input_size: int | None = None,
    ) -> None:
        self.cache, self.rope, self.scale = cache, rope, scale or cache.head_dim**-0.5
        inputs, heads = input_size or width, cache.kv_heads
        queries, keys = cache.query_heads * cache.head_dim, heads * cache.head_dim
        matrices = (
            column_parallel("query", "self_attn.q_proj.weight", queries, inputs),
            column_parallel("key", "self_attn.k_proj.weight", keys, inputs, heads),
            column_parallel("value", "self_attn.v_proj.weight", keys, inputs, heads),
        )
        self.query_key_value = Linear(*matrices)
        self.biases = nnx.data(Biases(*map(_bias_of, matrices)) if has_bias else None)
        self.head_norms = nnx.List(head_norms)
        self.output = Linear(row_parallel("output", "self_attn.o_proj.weight", width, queries))

    def __call__(self, x: Array, kv: LayerKV, context: ForwardContext) -> tuple[Update, LayerKV]:
        queries, keys, values = self._heads(x, context)
        rotary, window = self._rotary(context), self.cache.window
        attended, kv = context.attend(
            kv, queries, keys, values, rotary=rotary, scale=self.scale, window=window
        )
        return self.output.update(attended.reshape(len(x), -1), context, "attention_output"), kv

    def keys_and_values(self, x: Array, context: ForwardContext) -> tuple[Array, Array]:
        """As the KV pool keeps them."""
        _, keys, values = self._heads(x, context)
        return self._rotary(context)(keys), values

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        own = self.cache.on_device(num_shards)
        return 4 * itemsize * (own.query_heads + 2 * own.kv_heads) * own.head_dim

    @jax.named_scope("qkv")
    def _heads(self, x: Array, context: ForwardContext) -> list[Array]:
        """Queries, keys and values before RoPE, each `[T, heads, D]`."""
        size, parts = self.cache.head_dim, self.query_key_value(x, context)
        heads = list(self.biases(parts) if self.biases else parts)
        for index, norm in enumerate(self.head_norms):
            live_heads = context.live * (heads[index].shape[1] // size)
            heads[index] = norm(heads[index].reshape(-1, size), live_heads)
        return [part.reshape(len(x), -1, size) for part in heads]

    def _rotary(self, context: ForwardContext) -> Rotary:
        """XLA computes the angles once for all the layers that share them."""
        with jax.named_scope("rope"):
            cos, sin = self.rope.cos_sin(context.positions, self.cache.head_dim)
        return Rotary(self.output.ops, cos, sin, context.live)


def _bias_of(matrix: Parameter) -> Parameter:
    tensor = matrix.tensor.removesuffix("weight") + "bias"
    return Parameter(f"{matrix.name}_bias", tensor, matrix.shape[:1], split=-1, heads=matrix.heads)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseAttend:
    """An `Attend` for training: causal, differentiable, and with no KV.

    The flat batch is rows of one length, end to end. A row may hold several sequences.
    """

    positions: Array  # int32[rows, length]: each token's, in its own sequence

    def __call__(
        self,
        kv: None,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        rotary: Rotary,
        scale: float,
        window: int | None,
    ) -> tuple[Array, None]:
        queries, keys = rotary(queries), rotary(keys)
        (rows, length), (_, kv_heads, size) = self.positions.shape, keys.shape
        grouped = queries.reshape(rows, length, kv_heads, -1, size)
        keys, values = (x.reshape(rows, length, kv_heads, size) for x in (keys, values))
        distance = (jnp.arange(length)[:, None] - jnp.arange(length)[None])[None]
        reach = jnp.minimum(self.positions + 1, window or length)[..., None]
        visible = (distance >= 0) & (distance < reach)
        scores = scale * _einsum("bqhgd,bkhd->bhgqk", grouped, keys)
        weights = jax.nn.softmax(scores, where=visible[:, None, None]).astype(values.dtype)
        return _einsum("bhgqk,bkhd->bqhgd", weights, values).reshape(queries.shape), kv


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.float32)
