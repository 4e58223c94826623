"""LoRA's factors, in the layout that kernels/low_rank.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.ops.cpu import layout
from jaxserve.ops.cpu.library import check_shape
from jaxserve.ops.interface import LowRank, PackedWeight

_STRIP = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CpuFactors:
    shrink: Array
    expand: Array
    fits: tuple[int, tuple[int, ...], bool] = field(metadata={"static": True})
    """The `inputs`, `outputs` and `gated` of the weight that they change."""


def pack_factors(pairs: Sequence[tuple[Array, Array]], gated: bool) -> CpuFactors:
    rank, inputs = pairs[0][0].shape
    for a, b in pairs:
        check_shape("a shrinking factor", a, rank, inputs)
        check_shape("an expanding factor", b, len(b), rank)
    shrink = jnp.concatenate([layout.padded(layout.bits(a), 0, 2) for a, _ in pairs])
    expand = layout.fuse_outputs([layout.bits(b) for _, b in pairs], gated)
    return CpuFactors(
        layout.pair_inputs(layout.in_runs(shrink, _STRIP)),
        layout.pair_inputs(expand.reshape(-1, layout.PANEL // 2, rank)),
        (inputs, tuple(len(b) for _, b in pairs), gated),
    )


def low_rank_operands(low_rank: LowRank, weight: PackedWeight, tokens: int) -> list[Array]:
    factors, slots = low_rank
    wanted = weight.inputs, weight.outputs, weight.gated
    if factors.fits != wanted:
        raise ValueError(f"the factors fit (inputs, outputs, gated) = {factors.fits}, not {wanted}")
    if factors.shrink.shape[1:-4] != weight.data.shape[:-4] or factors.shrink.ndim < 5:
        raise ValueError("the factors must be stacked along a first axis of slots")
    check_shape("slots", slots, tokens)
    # Each slot's factors for each expert count as a slot of their own.
    shrink, expand = (
        part.reshape(-1, *part.shape[-4:]) for part in (factors.shrink, factors.expand)
    )
    return [slots.astype(jnp.int32), shrink, expand]
