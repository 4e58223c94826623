"""One layer of the transformer. It doesn't know how KV is kept or matmuls run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.models.collectives import add_shares
from jaxserve.models.residual import Residual
from jaxserve.models.sharding import AXIS
from jaxserve.models.spec import Experts, ModelSpec
from jaxserve.ops.interface import DenseOps, LayerKV, LowRank, PackedWeight
from jaxserve.ops.rotary import Rotary

ParameterSource = Callable[[str], Array]
"""Gives a canonical parameter by name. Each is asked for once, so it can be read on demand."""

FUSED = {
    "query_key_value": ("query", "key", "value"),
    "output": ("output",),
    "gate_up": ("gate", "up"),
    "down": ("down",),
}
"""The products of a layer, and the matrices in each."""
_BIASES, _HEAD_NORMS = ("query_bias", "key_bias", "value_bias"), ("query_norm", "key_norm")


class Attend(Protocol):
    """A pytree that adds keys and values to a layer's KV, and attends the queries to it.

    It first applies `rotary` to the queries and the keys.
    """

    def __call__(
        self,
        kv: LayerKV,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        rotary: Rotary,
        scale: float,
        window: int | None,
    ) -> tuple[Array, LayerKV]: ...


class Step(NamedTuple):
    """What a layer needs to know of the batch."""

    attend: Attend
    cos: Array
    sin: Array
    positions: Array
    live: Array
    changes: Mapping[str, LowRank]
    """What adapters add, by the names in `FUSED`."""

    @staticmethod
    def at(
        spec: ModelSpec, positions: Array, live: Array, attend: Attend, windowed: bool = False
    ) -> "Step":
        rope = spec.window_rope if windowed else spec.rope
        return Step(attend, *rope.cos_sin(positions, spec.head_dim), positions, live, {})


@partial(jax.jit, static_argnums=(0, 2, 3, 4))  # Compiled once a shape, not once a matrix.
def _pack(
    ops: DenseOps, matrices: Sequence[Array], gated: bool, int8: bool, across: str | None
) -> PackedWeight:
    pack = partial(ops.pack, gated=gated, int8=int8, across=across)
    return (jax.vmap(pack) if matrices[0].ndim == 3 else pack)(*matrices)


class Projection(nnx.Module):
    def __init__(
        self,
        ops: DenseOps,
        *matrices: Array,
        gated: bool = False,
        int8: bool = False,
        input_shards: int = 1,
    ) -> None:
        self.is_stack, across = matrices[0].ndim == 3, AXIS if input_shards > 1 else None
        self.packed = nnx.Param(_pack(ops, matrices, gated, int8, across))

    @property
    def weight(self) -> PackedWeight:
        return self.packed.get_value()

    def named(self, ops: DenseOps, *names: str) -> dict[str, Array]:
        """Its matrices, as they were given."""
        unpack = jax.vmap(ops.unpack) if self.is_stack else ops.unpack
        return dict(zip(names, unpack(self.weight), strict=True))


class Norm(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, scale: Array) -> None:
        self.ops, self.epsilon, self.offset = ops, spec.norm_epsilon, spec.family.norm_offset
        self.scale = nnx.Param(scale)

    def __call__(self, x: Array, live: Array) -> Array:
        return self.ops.rms_norm(x, self.scale[...], self.epsilon, live, self.offset)

    def add(self, x: Residual, live: Array) -> tuple[Array, Array]:
        """The stream with its update added, and the norm of that."""
        if x.update is None:
            return x.stream, self(x.stream, live)
        scale = self.scale[...]
        return self.ops.add_rms_norm(x.stream, x.update, scale, self.epsilon, live, self.offset)

    def named(self, name: str) -> dict[str, Array]:
        return {name: self.scale[...]}


class Output(nnx.Module):
    """The product with which attention or an MLP adds to the residual stream."""

    def __init__(self, spec: ModelSpec, ops: DenseOps, matrix: Array, scale: Array | None) -> None:
        self.ops, self.shards = ops, spec.num_shards
        self.projection = Projection(ops, matrix, int8=spec.int8_weights, input_shards=self.shards)
        self.norm = nnx.data(None if scale is None else Norm(spec, ops, scale))

    def __call__(self, x: Array, inputs: Array, live: Array, change: LowRank | None) -> Residual:
        start, weight = jnp.zeros_like(x) if self.norm else x, self.projection.weight
        add = partial(self.ops.add_linear, x=inputs, weight=weight, live=live, low_rank=change)
        total = add_shares(self.shards, self.ops, weight, start, add)
        return Residual(x, self.norm(total.total(), live)) if self.norm else total

    def named(self, matrix: str, norm: str) -> dict[str, Array]:
        return self.projection.named(self.ops, matrix) | (
            self.norm.named(norm) if self.norm else {}
        )


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> None:
        self.ops, self.activation = ops, spec.family.activation
        self.gate_up = Projection(ops, read("gate"), read("up"), gated=True, int8=spec.int8_weights)
        scale = read("mlp_output_norm") if spec.family.has_output_norms else None
        self.down = Output(spec, ops, read("down"), scale)

    def __call__(self, x: Array, inputs: Array, step: Step) -> Residual:
        change = step.changes.get("gate_up")
        gated = self.ops.gated_linear(
            inputs, self.gate_up.weight, step.live, change, self.activation
        )
        return self.down(x, gated, step.live, step.changes.get("down"))

    def parameters(self) -> dict[str, Array]:
        return self.gate_up.named(self.ops, "gate", "up") | self.down.named(
            "down", "mlp_output_norm"
        )


class Mixture(nnx.Module):
    def __init__(
        self, spec: ModelSpec, experts: Experts, ops: DenseOps, read: ParameterSource
    ) -> None:
        self.ops, self.top_k, self.renormalize = ops, experts.top_k, experts.renormalize
        self.shards, int8 = spec.num_shards, spec.int8_weights
        self.router = Projection(ops, read("router"))  # Never int8: rounding would change routes.
        pair = read("expert_gate"), read("expert_up")
        self.gate_up = Projection(ops, *pair, gated=True, int8=int8)
        self.down = Projection(ops, read("expert_down"), int8=int8, input_shards=self.shards)

    def __call__(self, x: Array, inputs: Array, step: Step) -> Residual:
        add = partial(
            self.ops.add_experts,
            x=inputs,
            router_logits=self.ops.logits(inputs, self.router.weight, step.live),
            gate_up=self.gate_up.weight,
            down=self.down.weight,
            live=step.live,
            top_k=self.top_k,
            renormalize=self.renormalize,
        )
        return add_shares(self.shards, self.ops, self.down.weight, x, add)

    def parameters(self) -> dict[str, Array]:
        return (
            self.router.named(self.ops, "router")
            | self.gate_up.named(self.ops, "expert_gate", "expert_up")
            | self.down.named(self.ops, "expert_down")
        )


class Layer(nnx.Module):
    def __init__(
        self, spec: ModelSpec, ops: DenseOps, read: ParameterSource, index: int = 0
    ) -> None:
        family, int8 = spec.family, spec.int8_weights
        self.ops, self.head_dim = ops, spec.head_dim
        self.scale, self.window = spec.attention_scale, spec.window_of(index)
        self.attention_norm = Norm(spec, ops, read("attention_norm"))
        self.query_key_value = Projection(ops, *map(read, FUSED["query_key_value"]), int8=int8)
        biases = _BIASES if family.has_qkv_bias else ()
        self.biases = nnx.List(nnx.Param(read(name)) for name in biases)
        norms = _HEAD_NORMS if family.has_qk_norm else ()
        self.head_norms = nnx.List(Norm(spec, ops, read(name)) for name in norms)
        scale = read("attention_output_norm") if family.has_output_norms else None
        self.output = Output(spec, ops, read("output"), scale)
        self.mlp_norm = Norm(spec, ops, read("mlp_norm"))
        experts = spec.experts_of(index)
        self.mlp = Mixture(spec, experts, ops, read) if experts else Mlp(spec, ops, read)

    @jax.jit  # Traced once for all the layers of a kind.
    def __call__(self, x: Residual, kv: LayerKV, step: Step) -> tuple[Residual, LayerKV]:
        with jax.named_scope("qkv"):
            stream, normed = self.attention_norm.add(x, step.live)
        return self.transform(stream, normed, kv, step)

    def keys_and_values(self, inputs: Array, step: Step) -> tuple[Array, Array]:
        """As the KV pool keeps them."""
        _, keys, values = self._heads(inputs, step)
        return self._rotary(step)(keys), values

    def _rotary(self, step: Step) -> Rotary:
        return Rotary(self.ops, step.cos, step.sin, step.live)

    def _heads(self, inputs: Array, step: Step) -> tuple[Array, Array, Array]:
        """Queries, keys and values before RoPE, each `[T, heads, D]`."""
        ops, live, size = self.ops, step.live, self.head_dim
        with jax.named_scope("qkv"):
            change = step.changes.get("query_key_value")
            parts = list(ops.linear(inputs, self.query_key_value.weight, live, change))
            for index, bias in enumerate(self.biases):
                parts[index] += bias[...][None]
            for index, norm in enumerate(self.head_norms):
                num_heads = parts[index].shape[1] // size
                parts[index] = norm(parts[index].reshape(-1, size), live * num_heads)
            queries, keys, values = (part.reshape(len(inputs), -1, size) for part in parts)
        return queries, keys, values

    def transform(
        self, x: Array, inputs: Array, kv: LayerKV, step: Step
    ) -> tuple[Residual, LayerKV]:
        """Adds attention over `inputs` to the stream `x`, and then the MLP."""
        heads, rotary = self._heads(inputs, step), self._rotary(step)
        attended, kv = step.attend(kv, *heads, rotary=rotary, scale=self.scale, window=self.window)
        with jax.named_scope("attention_output"):
            change = step.changes.get("output")
            residual = self.output(x, attended.reshape(len(x), -1), step.live, change)
        with jax.named_scope("mlp"):
            stream, normed = self.mlp_norm.add(residual, step.live)
            return self.mlp(stream, normed, step), kv

    def parameters(self) -> dict[str, Array]:
        """What it read, unpacked."""
        return {
            **self.attention_norm.named("attention_norm"),
            **self.query_key_value.named(self.ops, *FUSED["query_key_value"]),
            **{name: bias[...] for name, bias in zip(_BIASES, self.biases, strict=False)},
            **{n: norm.scale[...] for n, norm in zip(_HEAD_NORMS, self.head_norms, strict=False)},
            **self.output.named("output", "attention_output_norm"),
            **self.mlp_norm.named("mlp_norm"),
            **self.mlp.parameters(),
        }
