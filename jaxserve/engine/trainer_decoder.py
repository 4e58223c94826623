"""A decoder whose gradient keeps only each block's input, and computes the rest again."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block, Decoder
from jaxserve.layers.linear import Linear
from jaxserve.layers.mixer import Cache
from jaxserve.layers.parameter import declared, load
from jaxserve.layers.residual import Residual
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import LayerKV, LowRank, PackedWeight
from jaxserve.ops.xla import XlaDense
from jaxserve.ops.xla.experts import Routes
from jaxserve.weights.layout import whole
from jaxserve.weights.params import Flat


@dataclass(frozen=True)
class _TrainingDense(XlaDense):
    """All tiles in one product. A loop's gradient would pass over every expert for each tile."""

    def tile_height(self, tokens_per_expert: int) -> int:
        """There are then at most twice as many tiles as experts, and as many rows as are routed."""
        return max(tokens_per_expert, 1)

    def tiled_matmul(self, tiles: Array, weights: PackedWeight, routes: Routes) -> Array:
        chosen = jax.tree.map(lambda stacked: stacked[routes.experts], weights)
        return jax.vmap(lambda tile, own: self.matmul(tile, own, True))(tiles, chosen)


_OPS = _TrainingDense()


def trainer_decoder(spec: ModelSpec, params: Flat, adapter: Flat) -> Decoder:
    """`adapter` has a pair of factors for each matrix that it changes, under that one's name."""
    ends = load(spec.embedding_and_head(), lambda own: whole(params[own.name]), spec.loader(_OPS))
    blocks = []
    for index, kind in enumerate(spec.block_kinds):
        names = {
            own.name: f"layers.{index}.{own.name}" for own in declared(spec.outline.blocks[kind])
        }
        arrays, pairs = (
            {short: given[name] for short, name in names.items() if name in given}
            for given in (params, adapter)
        )
        blocks.append(_Rematerialised(spec, kind, arrays, pairs))
    return Decoder(ends, blocks)


class _Rematerialised(Block):
    """It fuses its matrices as it runs, so that no second copy of the weights is kept either."""

    def __init__(self, spec: ModelSpec, kind: int, arrays: Flat, pairs: Flat) -> None:
        self.spec, self.kind = nnx.static(spec), kind
        self.arrays, self.pairs = nnx.data(arrays), nnx.data(pairs)

    @property
    def cache(self) -> Cache | None:
        return self.spec.caches[self.kind]

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        spec, kind = self.spec, self.kind

        @jax.checkpoint
        def run(arrays: Flat, pairs: Flat, x: Residual, kv: LayerKV) -> tuple[Residual, LayerKV]:
            block = load(
                spec.whole_block(kind), lambda own: whole(arrays[own.name]), spec.loader(_OPS)
            )
            lora = {
                product.name: LowRank(_factors(product, pairs), jnp.zeros_like(context.positions))
                for product in spec.lora_targets(kind)
                if any(matrix.name in pairs for matrix in product.parameters)
            }
            return block(x, kv, context._replace(lora=lora))

        return run(self.arrays, self.pairs, x, kv)


def _factors(product: Linear, pairs: Flat) -> Any:
    """As the one slot of a `LowRank`. Its matrices share a rank, so zeros fill the gaps."""
    given = [pairs[matrix.name][0] for matrix in product.parameters if matrix.name in pairs]
    rank, dtype = max(shrink.shape[-2] for shrink in given), given[0].dtype
    padded = []
    for matrix in product.parameters:
        *experts, outputs, inputs = matrix.shape
        shrink = jnp.zeros((*experts, rank, inputs), dtype)
        expand = jnp.zeros((*experts, outputs, rank), dtype)
        if matrix.name in pairs:
            a, b = (own.astype(dtype) for own in pairs[matrix.name])
            shrink, expand = (
                shrink.at[..., : a.shape[-2], :].set(a),
                expand.at[..., : b.shape[-1]].set(b),
            )
        padded.append((shrink, expand))
    return jax.tree.map(lambda leaf: leaf[None], _OPS.pack_factors(padded, product.gated))
