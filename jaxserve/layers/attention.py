"""Grouped-query attention with RoPE."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax import Array

from jaxserve.cache.spec import PagedKV
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.kv_scales import KvScales
from jaxserve.layers.linear import Linear, Vectors, biases_of, column_parallel, row_parallel
from jaxserve.layers.mixer import Mixer
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.parameter import Parameter
from jaxserve.layers.residual import Update
from jaxserve.layers.rope import Rope
from jaxserve.ops.interface import AttentionOptions, LayerKV
from jaxserve.ops.rotary import Rotary


class Attention(Mixer):
    """Each token draws on the values of those whose keys suit its query.

    Args:
        width: that of the residual stream.
        cache: its heads and window, which are also what it keeps between steps.
        rope: rotates the queries and keys, if given.
        scale: the factor of the scores. By default, one over the root of a head's size.
        has_bias: whether the queries, keys and values have biases.
        has_output_bias: whether its last product has one.
        head_norms: applied to the queries, the keys and the values in turn, before RoPE.
        input_size: the width of what it reads, if not the stream's.
    """

    cache: PagedKV

    def __init__(
        self,
        width: int,
        cache: PagedKV,
        rope: Rope | None,
        *,
        scale: float | None = None,
        has_bias: bool = False,
        has_output_bias: bool = False,
        head_norms: Sequence[RMSNorm] = (),
        input_size: int | None = None,
    ) -> None:
        self.cache, self.rope, self.scale = cache, rope, scale or cache.head_dim**-0.5
        matrices = self.projections(input_size or width)
        self.query_key_value = Linear(*matrices)
        self.biases = nnx.data(biases_of(*matrices) if has_bias else None)
        self.head_norms = nnx.List(head_norms)
        sinks = Parameter("sinks", "self_attn.sinks", (cache.query_heads,), split=-1)
        self.sinks = nnx.data(Vectors(sinks) if cache.has_sinks else None)
        self.kv_scales: KvScales | None = nnx.data(None)
        attended = cache.query_heads * cache.head_dim
        output = row_parallel("output", "self_attn.o_proj.weight", width, attended)
        self.output = Linear(output)
        self.output_bias = nnx.data(biases_of(output) if has_output_bias else None)

    def projections(self, inputs: int) -> list[Parameter]:
        """The matrices whose products `project` gives."""
        cache, heads = self.cache, self.cache.kv_heads
        queries, keys = cache.query_heads * cache.head_dim, heads * cache.head_dim
        matrices = [
            column_parallel("query", "self_attn.q_proj.weight", queries, inputs),
            column_parallel("key", "self_attn.k_proj.weight", keys, inputs, heads),
            column_parallel("value", "self_attn.v_proj.weight", keys, inputs, heads),
        ]
        return matrices if cache.source is None else matrices[:1]

    @jax.named_scope("qkv")
    def project(self, x: Array, context: ForwardContext) -> Sequence[Array]:
        """Queries, keys and values before their norms and RoPE, each `[T, heads * D]`."""
        parts = self.query_key_value(x, context)
        return self.biases.added_to(parts) if self.biases else parts

    def __call__(self, x: Array, kv: LayerKV, context: ForwardContext) -> tuple[Update, LayerKV]:
        attended, kv = self.attend(self.project(x, context), kv, context)
        update = self.output.update(attended, context, "attention_output")
        return update.with_bias(self.output_bias.only[None]) if self.output_bias else update, kv

    def attend(
        self, projected: Sequence[Array], kv: LayerKV, context: ForwardContext
    ) -> tuple[Array, LayerKV]:
        """`[T, heads * D]`, and the KV with these tokens' in it."""
        queries, *new = self._heads(projected, context)
        sinks = self.sinks.only if self.sinks else None
        options = AttentionOptions(
            self.scale, self.cache.window, soft_cap=self.cache.soft_cap, sinks=sinks
        )
        if self.kv_scales:
            queries, new = self.kv_scales.before(queries, new)
        attended, kv = context.attend(kv, queries, new, self._rotary(context), options)
        if self.kv_scales:
            attended = self.kv_scales.after(attended)
        return attended.reshape(len(attended), -1), kv

    def keys_and_values(self, x: Array, context: ForwardContext) -> tuple[Array, Array]:
        """As the KV pool keeps them."""
        _, keys, values = self._heads(self.project(x, context)[:3], context)
        rotary = self._rotary(context)
        return rotary(keys) if rotary else keys, values

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        own = self.cache.on_device(num_shards)
        return 4 * itemsize * (own.query_heads + 2 * own.kv_heads) * own.head_dim

    @jax.named_scope("qkv")
    def _heads(self, projected: Sequence[Array], context: ForwardContext) -> list[Array]:
        """Each `[T, heads, D]`."""
        parts = list(projected)
        for index, norm in enumerate(self.head_norms):
            parts[index] = norm.of_heads(parts[index], context.live)
        return [part.reshape(len(part), -1, self.cache.head_dim) for part in parts]

    def _rotary(self, context: ForwardContext) -> Rotary | None:
        """XLA computes the angles once for all the layers that share them."""
        if self.rope is None:
            return None
        positions = context.positions if context.coordinates is None else context.coordinates
        with jax.named_scope("rope"):
            cos, sin = self.rope.cos_sin(positions, self.cache.head_dim, context.is_long)
        return Rotary(self.output.ops, cos, sin, context.live)
