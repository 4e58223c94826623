"""The dense layers on the CPU kernels. Activations are bfloat16, and sums float32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.ops.cpu import layout
from jaxserve.ops.cpu.library import Kernels, check_shape
from jaxserve.ops.cpu.low_rank import CpuFactors, low_rank_operands, pack_factors
from jaxserve.ops.formats import FLOATS, INT8, Grouped, Quantised, WeightFormat
from jaxserve.ops.formats.grouped import GroupScales, fuse, input_groups
from jaxserve.ops.interface import Activation, ClampedSwiGLU, LowRank, PackedWeight, Routing

_ACTIVATIONS = "silu", "gelu", "clamped", "relu2"  # As in kernels/block.h.
_CODES = "uint4", "uint8", "fp4", "fp8", "compact4"  # As in kernels/grouped.h.


@dataclass(frozen=True)
class CpuDense:
    kernels: Kernels
    name: str = "cpu"
    float32_products = True

    def pack(
        self,
        *matrices: Array,
        gated: bool = False,
        format: WeightFormat = FLOATS,
        across: str | None = None,
    ) -> PackedWeight:
        if isinstance(format, Grouped):
            whole = format.round(jnp.concatenate(matrices), across)
            ends = pairwise(accumulate(map(len, matrices), initial=0))
            rounded = (whole.with_outputs(itemgetter(slice(*own))) for own in ends)
            return self.pack_quantised(*rounded, gated=gated)
        if format not in (FLOATS, INT8):
            raise ValueError(f"the CPU kernels have no layout for {format}")
        inputs = matrices[0].shape[1]
        for matrix in matrices:
            if matrix.dtype != jnp.bfloat16:
                raise ValueError(f"the CPU kernels need bfloat16 weights, not {matrix.dtype}")
            check_shape("a fused matrix", matrix, len(matrices[0] if gated else matrix), inputs)
        outputs = tuple(map(len, matrices))
        if format.is_quantised:
            fused = layout.fuse_outputs([layout.bits(matrix) for matrix in matrices], gated)
            codes, scales = format.encode(fused.view(jnp.bfloat16), across)
            data = layout.pair_inputs(codes)
        else:  # XLA's transposition would be most of an update of the weights.
            panels = ShapeDtypeStruct(layout.panels_shape(outputs, inputs, gated), jnp.uint16)
            data, scales = self.kernels.call("pack", panels, *matrices, gated=gated), None
        return PackedWeight(data, outputs, inputs, gated, matrices[0].dtype, format, scales)

    def pack_quantised(self, *matrices: Quantised, gated: bool = False) -> PackedWeight:
        fused = fuse(matrices, partial(layout.fuse_outputs, gated=gated))
        outputs, inputs = tuple(len(own.codes) for own in matrices), fused.codes.shape[-1]
        data, scales = fused.packed()
        if isinstance(scales, GroupScales):
            index = input_groups(scales.groups, inputs + -inputs % 8)
            data, scales = data.swapaxes(1, 2)[..., None], _swap_entries(scales, index)
        else:
            data = layout.pair_inputs(data)
        return PackedWeight(data, outputs, inputs, gated, fused.dtype, fused.format, scales)

    def unpack(self, weight: PackedWeight) -> tuple[Array, ...]:
        fused, scales = layout.unpair_inputs(weight.data, weight.inputs), weight.scales
        if isinstance(scales, GroupScales):
            scales = _swap_entries(scales, cast(Array, scales.groups.index)[: weight.inputs])
        if scales is None:
            fused = fused.view(jnp.bfloat16)
        else:
            fused = weight.format.decode(fused, scales)[..., : weight.inputs].astype(jnp.bfloat16)
        return tuple(layout.split_outputs(fused, weight.outputs, weight.gated))

    def pack_factors(self, pairs: Sequence[tuple[Array, Array]], gated: bool = False) -> CpuFactors:
        pack = partial(pack_factors, gated=gated)
        return (jax.vmap(pack) if pairs[0][0].ndim == 3 else pack)(pairs)

    def embed(self, token_ids: Array, weight: PackedWeight) -> Array:
        rows = ShapeDtypeStruct((len(token_ids), weight.inputs), jnp.float32)
        return self.kernels.call("embed", rows, token_ids.astype(jnp.int32), *_arrays(weight))

    def rms_norm(
        self, x: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> Array:
        check_shape("x", x, len(x), len(scale))
        normed = ShapeDtypeStruct(x.shape, jnp.bfloat16)
        operands = x.astype(jnp.float32), scale.astype(jnp.bfloat16), live
        return self.kernels.call(
            "rms_norm", normed, *operands, offset=np.float32(offset), epsilon=np.float32(epsilon)
        )

    def add_rms_norm(
        self, x: Array, update: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> tuple[Array, Array]:
        total = x + update.astype(jnp.float32)
        return total, self.rms_norm(total, scale, epsilon, live, offset)

    def rotate(self, x: Array, cos: Array, sin: Array, live: Array) -> Array:
        check_shape("x", x, len(cos), x.shape[1], max(x.shape[2], 2 * cos.shape[1]))
        check_shape("sin", sin, *cos.shape)
        x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
        return self.kernels.call("rotate", ShapeDtypeStruct(x.shape, x.dtype), x, cos, sin, live)

    def linear(
        self, x: Array, weight: PackedWeight, live: Array, low_rank: LowRank | None = None
    ) -> tuple[Array, ...]:
        results = [ShapeDtypeStruct((len(x), size), jnp.bfloat16) for size in weight.outputs]
        return tuple(self.kernels.call("linear", results, *_product(x, weight, live, low_rank)))

    def gated_linear(
        self,
        x: Array,
        weight: PackedWeight,
        live: Array,
        low_rank: LowRank | None = None,
        activation: Activation = "silu",
    ) -> Array:
        size, _ = weight.outputs
        return self.kernels.call(
            "gated_linear",
            ShapeDtypeStruct((len(x), size), jnp.bfloat16),
            *_product(x, weight, live, low_rank, gated=True),
            **_attributes(activation),
        )

    def add_linear(
        self,
        residual: Array,
        x: Array,
        weight: PackedWeight,
        live: Array,
        low_rank: LowRank | None = None,
    ) -> Array:
        (size,) = weight.outputs
        check_shape("residual", residual, len(x), size)
        result = ShapeDtypeStruct(residual.shape, jnp.float32)
        operands = residual.astype(jnp.float32), *_product(x, weight, live, low_rank)
        return self.kernels.call("add_linear", result, *operands, in_place=1)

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
        if gate_up.data.ndim != 5 or gate_up.data.shape[:-4] != down.data.shape[:-4]:
            raise ValueError("the weights must be stacked along one first axis of experts")
        has_gate = activation != "relu2"
        if down.gated or gate_up.outputs != (down.inputs,) * (1 + has_gate):
            raise ValueError("down must be ungated, and take what gate_up gives")
        check_shape("experts", routing.experts, len(x), routing.weights.shape[-1])
        check_shape("weights", routing.weights, *routing.experts.shape)
        check_shape("residual", residual, len(x), *down.outputs)
        for bias in biases:
            check_shape("a bias", bias, len(down.data), down.inputs)
        changes = [
            low_rank_operands(low_rank, weight, len(x)) if low_rank else []
            for low_rank, weight in zip(low_ranks, (gate_up, down), strict=True)
        ]
        return self.kernels.call(
            "add_experts",
            ShapeDtypeStruct(residual.shape, jnp.float32),
            residual.astype(jnp.float32),
            _left_side(x, gate_up, has_gate),
            routing.experts.astype(jnp.int32),
            routing.weights.astype(jnp.float32),
            live,
            *_arrays(gate_up),
            *_arrays(down),
            *(bias.astype(jnp.bfloat16) for bias in biases),
            *changes[0],
            *changes[1],
            in_place=1,
            num_experts=np.int64(len(down.data)),
            has_biases=bool(biases),
            changes_gate_up=bool(changes[0]),
            **_attributes(activation),
        )

    def logits(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        (size,) = weight.outputs
        result = ShapeDtypeStruct((len(x), size), jnp.float32)
        return self.kernels.call("logits", result, *_product(x, weight, live))


def _attributes(activation: Activation) -> dict[str, Any]:
    is_clamped = isinstance(activation, ClampedSwiGLU)
    alpha, limit = map(np.float32, activation if is_clamped else (0, 0))
    kind = _ACTIVATIONS.index("clamped" if is_clamped else str(activation))
    return {"activation": np.int64(kind), "alpha": alpha, "limit": limit}


def _product(
    x: Array,
    weight: PackedWeight,
    live: Array,
    low_rank: LowRank | None = None,
    gated: bool = False,
) -> list[Array]:
    """The operands that every product's handler takes."""
    change = [] if low_rank is None else low_rank_operands(low_rank, weight, len(x))
    return [_left_side(x, weight, gated), live, *_arrays(weight), *change]


def _left_side(x: Array, weight: PackedWeight, gated: bool) -> Array:
    if weight.gated != gated:
        raise ValueError(f"this product needs a weight packed with gated={gated}")
    check_shape("x", x, len(x), weight.inputs)
    return layout.padded(x.astype(jnp.bfloat16), 1, 2)


def _arrays(weight: PackedWeight) -> list[Array]:
    arrays = jax.tree.leaves((weight.data, weight.scales))
    if isinstance(weight.format, Grouped):
        code, size = weight.format.code, 0 if weight.format.is_indexed else weight.format.size
        arrays.append(jnp.array([_CODES.index(code), weight.inputs, size], jnp.int32))
    return arrays


def _swap_entries(scales: GroupScales, index: Array) -> GroupScales:
    """To the kernels' `[panels, groups, columns]`, or back."""
    entries = scales.groups.entries.swapaxes(1, 2)
    if (balance := scales.groups.balance) is not None:
        balance = layout.padded(balance, 0, 8)[: len(index)]
    groups = replace(scales.groups, entries=entries, index=index, balance=balance)
    return scales._replace(groups=groups)
