"""The dense layers in plain XLA. They are differentiable, and compute padding rows too."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.formats import FLOATS, Quantised, WeightFormat
from jaxserve.ops.formats.base import product
from jaxserve.ops.formats.grouped import fuse
from jaxserve.ops.interface import Activation, ClampedSwiGLU, LowRank, PackedWeight, Routing
from jaxserve.ops.xla.experts import Routes, sort_into_tiles

_ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


class _Factors(NamedTuple):
    shrink: Array  # [matrices * rank, inputs]
    expand: tuple[Array, ...]  # [rank, outputs] for each matrix


class _ExpertFactors(NamedTuple):
    """Each has a first axis of experts, so that `tiled_matmul` takes it."""

    shrink: PackedWeight
    expand: tuple[PackedWeight, ...]


@dataclass(frozen=True)
class XlaDense:
    float32_products: bool = True
    """The CPU converts bfloat16 weights on every step without this; a GPU moves more with it."""
    name: str = "xla"

    def pack(
        self,
        *matrices: Array,
        gated: bool = False,
        format: WeightFormat = FLOATS,
        across: str | None = None,
    ) -> PackedWeight:
        outputs, fused = tuple(len(matrix) for matrix in matrices), jnp.concatenate(matrices)
        data, scales = format.encode(fused, across)
        return PackedWeight(data, outputs, fused.shape[1], gated, fused.dtype, format, scales)

    def pack_quantised(self, *matrices: Quantised, gated: bool = False) -> PackedWeight:
        fused = fuse(matrices, jnp.concatenate)
        outputs, inputs = tuple(len(own.codes) for own in matrices), fused.codes.shape[1]
        data, scales = fused.packed()
        return PackedWeight(data, outputs, inputs, gated, fused.dtype, fused.format, scales)

    def unpack(self, weight: PackedWeight) -> tuple[Array, ...]:
        matrix = weight.format.decode(weight.data, weight.scales)[:, : weight.inputs]
        return _split(matrix.astype(weight.dtype), weight, axis=0)

    def pack_factors(
        self, pairs: Sequence[tuple[Array, Array]], gated: bool = False
    ) -> _Factors | _ExpertFactors:
        if pairs[0][0].ndim == 3:
            pack = jax.vmap(self.pack)
            return _ExpertFactors(pack(*(a for a, _ in pairs)), tuple(pack(b) for _, b in pairs))
        return _Factors(jnp.concatenate([a for a, _ in pairs]), tuple(b.T for _, b in pairs))

    def embed(self, token_ids: Array, weight: PackedWeight) -> Array:
        data, scales = jax.tree.map(lambda own: own[token_ids], (weight.data, weight.scales))
        return weight.format.decode(data, scales)[..., : weight.inputs].astype(jnp.float32)

    def rms_norm(
        self, x: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> Array:
        x = x.astype(jnp.float32)
        normed = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
        return (normed * (offset + scale.astype(jnp.float32))[None]).astype(scale.dtype)

    def add_rms_norm(
        self, x: Array, update: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> tuple[Array, Array]:
        total = x + update.astype(jnp.float32)
        return total, self.rms_norm(total, scale, epsilon, live, offset)

    def rotate(self, x: Array, cos: Array, sin: Array, live: Array) -> Array:
        pairs = cos.shape[1]
        first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        parts = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(parts, axis=-1).astype(x.dtype)

    def linear(
        self, x: Array, weight: PackedWeight, live: Array, low_rank: LowRank | None = None
    ) -> tuple[Array, ...]:
        parts = _split(self.matmul(x, weight, self.float32_products), weight, axis=1)
        if low_rank is None:
            return parts
        changes = _low_rank_changes(x, low_rank)
        return tuple((p + c).astype(p.dtype) for p, c in zip(parts, changes, strict=True))

    def gated_linear(
        self,
        x: Array,
        weight: PackedWeight,
        live: Array,
        low_rank: LowRank | None = None,
        activation: Activation = "silu",
    ) -> Array:
        gate, up = self.linear(x, weight, live, low_rank)
        return _gate(gate, up, activation).astype(weight.dtype)

    def add_linear(
        self,
        residual: Array,
        x: Array,
        weight: PackedWeight,
        live: Array,
        low_rank: LowRank | None = None,
    ) -> Array:
        return residual + self.linear(x, weight, live, low_rank)[0].astype(jnp.float32)

    def add_experts(
        self,
        residual: Array,
        x: Array,
        routing: Routing,
        gate_up: PackedWeight,
        down: PackedWeight,
        live: Array,
        activation: Activation = "silu",
        biases: Sequence[Array] = (),
        low_ranks: tuple[LowRank | None, LowRank | None] = (None, None),
    ) -> Array:
        routes, slots = self._routes(routing, len(down.data), live, low_ranks[0] or low_ranks[1])

        def multiply(tiles: Array, weights: PackedWeight, low_rank: LowRank | None) -> list[Array]:
            parts = _split(self.tiled_matmul(tiles, weights, routes), weights, axis=2)
            if low_rank is None:
                return list(parts)
            changes = self._expert_changes(tiles, low_rank.factors, routes, slots)
            return [part + change for part, change in zip(parts, changes, strict=True)]

        hidden = multiply(x.astype(gate_up.dtype)[routes.tokens], gate_up, low_ranks[0])
        for index, bias in enumerate(biases):
            hidden[index] += bias[routes.experts][:, None]
        if activation == "relu2":
            activated = jnp.square(jax.nn.relu(hidden[0]))
        else:
            activated = _gate(hidden[0], hidden[1], activation)
        return residual + routes.combine(
            *multiply(activated.astype(down.dtype), down, low_ranks[1])
        )

    def _routes(
        self, routing: Routing, num_experts: int, live: Array, low_rank: LowRank | None
    ) -> tuple[Routes, Array]:
        """With adapters, a tile's tokens also share their slot, which is the second result."""
        choices = 1
        if low_rank:
            choices += len(low_rank.factors.shrink.data)
            routing = routing._replace(
                experts=routing.experts * choices + low_rank.slots[:, None] + 1
            )
        height = self.tile_height(routing.experts.size // (num_experts * choices))
        routes = sort_into_tiles(routing, num_experts * choices, live, height)
        return routes._replace(experts=routes.experts // choices), routes.experts % choices - 1

    def _expert_changes(
        self, tiles: Array, factors: _ExpertFactors, routes: Routes, slots: Array
    ) -> list[Array]:
        """Each slot's factors for each expert count as an expert of their own."""
        num_experts = factors.shrink.data.shape[1]
        shrink, expand = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), factors)
        own = routes._replace(experts=jnp.maximum(slots, 0) * num_experts + routes.experts)
        narrow = jnp.where((slots >= 0)[:, None, None], self.tiled_matmul(tiles, shrink, own), 0)
        parts = _split(narrow.astype(tiles.dtype), shrink, axis=2)
        return [self.tiled_matmul(part, b, own) for part, b in zip(parts, expand, strict=True)]

    def logits(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        return self.matmul(x, weight, float32_result=True)

    def matmul(self, x: Array, weight: PackedWeight, float32_result: bool) -> Array:
        """Every product of a packed weight ends here or in `tiled_matmul`."""
        dtype = jnp.float32 if float32_result else weight.dtype
        return weight.format.multiply(x, weight.data, weight.scales, weight.dtype, dtype)

    def tile_height(self, tokens_per_expert: int) -> int:
        """An expert's last tile is half empty on average, so a tile is well under its share."""
        return min(max(tokens_per_expert // 2, 1), 256)

    def tiled_matmul(self, tiles: Array, weights: PackedWeight, routes: Routes) -> Array:
        """Each tile `[height, inputs]` by its own expert. Tiles not in use are unspecified."""

        def multiply(tile: Array, expert: Array) -> Array:
            own = jax.tree.map(lambda stacked: stacked[expert], weights)
            return self.matmul(tile, own, float32_result=True)

        def skip(tile: Array, expert: Array) -> Array:
            return jnp.zeros((len(tile), sum(weights.outputs)), jnp.float32)

        in_use = jnp.arange(len(tiles)) < routes.num_tiles
        return lax.map(
            lambda item: lax.cond(item[0], multiply, skip, *item[1:]),
            (in_use, tiles, routes.experts),
        )


def _low_rank_changes(x: Array, low_rank: LowRank) -> list[Array]:
    """All slots in one product. That is cheap while slots times rank is well below the width."""
    (shrink, expand), slots = low_rank
    narrow = product("ti,sri->tsr", x, shrink, jnp.float32)
    is_own = slots[:, None] == jnp.arange(len(shrink))[None]
    parts = jnp.split(jnp.where(is_own[..., None], narrow, 0), len(expand), axis=2)
    return [product("tsr,sro->to", *pair, jnp.float32) for pair in zip(parts, expand, strict=True)]


def _gate(gate: Array, up: Array, activation: Activation) -> Array:
    gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
    if isinstance(activation, ClampedSwiGLU):
        alpha, limit = activation
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)
    return _ACTIVATIONS[activation](gate) * up


def _split(fused: Array, weight: PackedWeight, axis: int) -> tuple[Array, ...]:
    return tuple(jnp.split(fused, list(accumulate(weight.outputs[:-1])), axis=axis))
