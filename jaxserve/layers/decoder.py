"""Blocks in a row, over a flat batch of tokens."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.cache.spec import PagedKV
from jaxserve.layers.context import Attend, ForwardContext
from jaxserve.layers.embedding import EmbeddingAndHead
from jaxserve.layers.mixer import Cache, Mixer
from jaxserve.layers.residual import Residual
from jaxserve.ops.interface import LayerKV, LowRank


class Block(nnx.Module):
    """One layer of a model. A family adds the norms, and says how they all connect."""

    attention: Mixer

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        raise NotImplementedError

    @property
    def cache(self) -> Cache | None:
        """What it keeps between steps."""
        return self.attention.cache

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        parts = (part for part in vars(self).values() if hasattr(part, "activation_bytes"))
        return sum(part.activation_bytes(itemsize, num_shards) for part in parts)


@jax.jit  # Traced once for all the blocks of a kind.
def run_block(
    block: Block, x: Residual, kv: LayerKV, context: ForwardContext
) -> tuple[Residual, LayerKV]:
    return block(x, kv, context)


class Place(NamedTuple):
    """Where a block keeps its KV or state. Blocks share a pool if they use different pages."""

    pool: int | None
    attend: Attend


class Replacements(NamedTuple):
    """Tokens that enter the stream as given, and not as their embeddings."""

    where: Array  # bool[T]
    values: Array  # float32[T, H]


class Decoded(NamedTuple):
    hidden: Array  # float32[T, H]: the last block's output
    kv: list[LayerKV]
    layer_inputs: list[Array]
    """The residual stream as it enters each block, and last as it leaves them all."""


class Decoder(nnx.Module):
    scopes = (("blocks", "layers.{}."),)

    def __init__(self, ends: EmbeddingAndHead, blocks: Iterable[Block]) -> None:
        self.ends, self.blocks = ends, nnx.List(blocks)

    def __call__(
        self,
        token_ids: Array,
        kv: Sequence[LayerKV],
        context: ForwardContext,
        places: Sequence[Place] = (),
        lora: Sequence[Mapping[str, LowRank]] = (),
        additions: Mapping[int, Array] | None = None,
        replacements: Replacements | None = None,
    ) -> Decoded:
        """Runs every block.

        Args:
            token_ids: int32 `[T]`.
            kv: the pools.
            context: for every block.
            places: by block. By default, each has its own pool, and attends as `context` does.
            lora: by block, what adapters add.
            additions: by block, a float32 `[T, H]` that joins the stream as it enters.
            replacements: for the tokens of images.
        """
        with jax.named_scope("embed"):
            x = Residual(self.ends.embed(token_ids) * self.ends.input_scale)
            if replacements:
                x = Residual(jnp.where(replacements.where[:, None], replacements.values, x.stream))
            beside = self.ends.side_inputs(token_ids, x.stream, context.live)
        pools, layer_inputs = list(kv), []
        for index, block in enumerate(self.blocks):
            if additions and index in additions:
                x = x._replace(stream=x.stream + additions[index])
            layer_inputs.append(x.total())
            place = places[index] if places else Place(_owner(index, block), context.attend)
            own = context._replace(
                attend=place.attend,
                lora=lora[index] if lora else None,
                side_input=beside[index] if beside else None,
            )
            if place.pool is None:
                x, _ = run_block(block, x, None, own)
            else:
                x, pools[place.pool] = run_block(block, x, pools[place.pool], own)
        layer_inputs.append(x.total())
        return Decoded(layer_inputs[-1], pools, layer_inputs)


def _owner(index: int, block: Block) -> int:
    source = block.cache.source if isinstance(block.cache, PagedKV) else None
    return index if source is None else source
