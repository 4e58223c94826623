"""The transformer, over a flat batch of tokens. One decoder serves every family."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
from flax import nnx
from jax import Array

from jaxserve.models import collectives
from jaxserve.models.layer import Attend, Layer, Norm, ParameterSource, Projection, Step
from jaxserve.models.residual import Residual
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import DenseOps, LayerKV, LowRank


class Place(NamedTuple):
    """Where a layer keeps its KV. Layers share a pool if they attend through different pages."""

    pool: int
    attend: Attend


class Decoded(NamedTuple):
    hidden: Array
    """The last layer's `[T, hidden]`, which the head takes."""
    kv: list[LayerKV]
    layer_inputs: list[Array]
    """The residual stream as it enters each layer, and last as it leaves them all."""


class Ends(nnx.Module):
    """The embedding and the head, which may be one matrix."""

    def __init__(self, spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> None:
        self.ops = ops
        self.norm = Norm(spec, ops, read("final_norm"))
        self.embedding = Projection(ops, read("embedding"), int8=spec.int8_weights)
        self.untied = nnx.data(
            None if spec.tied_embeddings else Projection(ops, read("head"), int8=spec.int8_weights)
        )

    @property
    def head(self) -> Projection:
        return self.untied or self.embedding

    def parameters(self) -> dict[str, Array]:
        found = self.embedding.named(self.ops, "embedding") | self.norm.named("final_norm")
        return found | (self.untied.named(self.ops, "head") if self.untied else {})


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, ends: Ends, layers: Iterable[Layer]) -> None:
        self.spec, self.ops, self.ends, self.layers = spec, ops, ends, nnx.List(layers)

    @staticmethod
    def of(spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> "Decoder":
        layers = (
            Layer(spec, ops, _within(f"layers.{index}.", read), index)
            for index in range(spec.num_layers)
        )
        return Decoder(spec, ops, Ends(spec, ops, read), layers)

    def __call__(
        self,
        token_ids: Array,
        positions: Array,
        live: Array,
        kv: Sequence[LayerKV],
        attend: Attend,
        places: Sequence[Place] = (),
        changes: Sequence[Mapping[str, LowRank]] = (),
    ) -> Decoded:
        """`places` and `changes` go by layer. By default each has its own pool, and no adapter."""
        spec, pools = self.spec, list(kv)
        with jax.named_scope("embed"):
            x = self.embed(token_ids)
            if spec.family.scales_embedding:
                x *= spec.hidden_size**0.5
            full, windowed = (Step.at(spec, positions, live, attend, w) for w in (False, True))
        residual, stream = Residual(x), [x]
        for index, layer in enumerate(self.layers):
            place = places[index] if places else Place(index, attend)
            step = windowed if layer.window else full
            step = step._replace(attend=place.attend, changes=changes[index] if changes else {})
            residual, pools[place.pool] = layer(residual, pools[place.pool], step)
            stream.append(residual.total())
        return Decoded(stream[-1], pools, stream)

    def embed(self, token_ids: Array) -> Array:
        return collectives.embed(self.spec, self.ops, token_ids, self.ends.embedding.weight)

    @jax.named_scope("logits")
    def head(self, hidden: Array, live: Array) -> Array:
        return self.logits(self.ends.norm(hidden, live), live)

    def logits(self, normed: Array, live: Array) -> Array:
        own = self.ops.logits(normed, self.ends.head.weight, live)
        return collectives.join_logits(self.spec, own)


def _within(prefix: str, read: ParameterSource) -> ParameterSource:
    return lambda name: read(prefix + name)
