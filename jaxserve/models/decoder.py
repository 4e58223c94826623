"""The transformer, over a flat batch of tokens. It doesn't know how KV is kept or matmuls run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import jax
from flax import nnx
from jax import Array

from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import DenseOps, LayerKV, PackedWeight

ParameterSource = Callable[[str], Array]
"""Gives a canonical parameter by name. Each is asked for once, so it can be read on demand."""


class Attend(Protocol):
    """A pytree that adds keys and values to a layer's KV, and attends the queries to it."""

    def __call__(
        self, kv: LayerKV, queries: Array, keys: Array, values: Array
    ) -> tuple[Array, LayerKV]: ...


class Decoded(NamedTuple):
    hidden: Array
    """The last layer's `[T, hidden]`, which the head takes."""
    kv: list[LayerKV]
    layer_inputs: list[Array]
    """The residual stream as it enters each layer, and last as it leaves them all."""


class Step(NamedTuple):
    """What every layer shares."""

    attend: Attend
    cos: Array
    sin: Array
    positions: Array
    live: Array

    @staticmethod
    def at(spec: ModelSpec, positions: Array, live: Array, attend: Attend) -> "Step":
        return Step(attend, *spec.rope.cos_sin(positions, spec.head_dim), positions, live)


@partial(jax.jit, static_argnames=("ops", "gated"))  # Compiled once a shape, not once a matrix.
def _pack(ops: DenseOps, matrices: Sequence[Array], gated: bool) -> PackedWeight:
    return ops.pack(*matrices, gated=gated)


class Projection(nnx.Module):
    def __init__(self, ops: DenseOps, *matrices: Array, gated: bool = False) -> None:
        self.packed = nnx.Param(_pack(ops, matrices, gated))

    @property
    def weight(self) -> PackedWeight:
        return self.packed.get_value()


class Norm(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, scale: Array) -> None:
        self.ops, self.epsilon = ops, spec.norm_epsilon
        self.scale = nnx.Param(scale)

    def __call__(self, x: Array, live: Array) -> Array:
        return self.ops.rms_norm(x, self.scale[...], self.epsilon, live)


class Layer(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> None:
        self.ops, self.head_dim = ops, spec.head_dim
        self.attention_norm = Norm(spec, ops, read("attention_norm"))
        self.query_key_value = Projection(ops, read("query"), read("key"), read("value"))
        biases = ("query_bias", "key_bias", "value_bias") if spec.has_qkv_bias else ()
        self.biases = nnx.List(nnx.Param(read(name)) for name in biases)
        norms = ("query_norm", "key_norm") if spec.has_qk_norm else ()
        self.head_norms = nnx.List(Norm(spec, ops, read(name)) for name in norms)
        self.output = Projection(ops, read("output"))
        self.mlp_norm = Norm(spec, ops, read("mlp_norm"))
        self.gate_up = Projection(ops, read("gate"), read("up"), gated=True)
        self.down = Projection(ops, read("down"))

    @jax.jit  # Traced once for all the layers.
    def __call__(self, x: Array, kv: LayerKV, step: Step) -> tuple[Array, LayerKV]:
        with jax.named_scope("qkv"):
            normed = self.attention_norm(x, step.live)
        return self.transform(x, normed, kv, step)

    def heads(self, inputs: Array, step: Step) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each `[T, heads, D]`."""
        ops, live, size = self.ops, step.live, self.head_dim
        with jax.named_scope("qkv"):
            parts = list(ops.linear(inputs, self.query_key_value.weight, live))
            for index, bias in enumerate(self.biases):
                parts[index] += bias[...][None]
            for index, norm in enumerate(self.head_norms):
                num_heads = parts[index].shape[1] // size
                parts[index] = norm(parts[index].reshape(-1, size), live * num_heads)
            queries, keys, values = (part.reshape(len(inputs), -1, size) for part in parts)
        with jax.named_scope("rope"):
            queries, keys = (ops.rotate(h, step.cos, step.sin, live) for h in (queries, keys))
        return queries, keys, values

    def transform(self, x: Array, inputs: Array, kv: LayerKV, step: Step) -> tuple[Array, LayerKV]:
        """Adds attention over `inputs` to the stream `x`, and then the MLP."""
        ops, live = self.ops, step.live
        attended, kv = step.attend(kv, *self.heads(inputs, step))
        with jax.named_scope("attention_output"):
            x = ops.add_linear(x, attended.reshape(len(x), -1), self.output.weight, live)
        with jax.named_scope("mlp"):
            gated = ops.gated_linear(self.mlp_norm(x, live), self.gate_up.weight, live)
            return ops.add_linear(x, gated, self.down.weight, live), kv


class Head(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> None:
        self.ops = ops
        self.norm = Norm(spec, ops, read("final_norm"))
        self.projection = Projection(ops, read("embedding" if spec.tied_embeddings else "head"))

    @jax.named_scope("logits")
    def __call__(self, hidden: Array, live: Array) -> Array:
        return self.ops.logits(self.norm(hidden, live), self.projection.weight, live)


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> None:
        self.spec, self.ops = spec, ops
        # The largest matrices go first, while there is most room to pack them.
        self.head = Head(spec, ops, read)
        self.embedding = nnx.data(
            None if spec.tied_embeddings else Projection(ops, read("embedding"))
        )
        self.layers = nnx.List(
            Layer(spec, ops, _within(f"layers.{index}.", read)) for index in range(spec.num_layers)
        )

    def __call__(
        self, token_ids: Array, positions: Array, live: Array, kv: Sequence[LayerKV], attend: Attend
    ) -> Decoded:
        with jax.named_scope("embed"):
            x = self.ops.embed(token_ids, (self.embedding or self.head.projection).weight)
            step = Step.at(self.spec, positions, live, attend)
        new_kv, stream = [], [x]
        for layer, layer_kv in zip(self.layers, kv, strict=True):
            x, layer_kv = layer(x, layer_kv, step)
            new_kv.append(layer_kv)
            stream.append(x)
        return Decoded(x, new_kv, stream)


def _within(prefix: str, read: ParameterSource) -> ParameterSource:
    return lambda name: read(prefix + name)
