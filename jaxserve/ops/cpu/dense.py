"""The dense layers on the CPU kernels. Activations are bfloat16, and sums float32."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.ops.cpu import layout
from jaxserve.ops.cpu.library import Kernels, check_shape
from jaxserve.ops.cpu.low_rank import CpuFactors, low_rank_operands, pack_factors
from jaxserve.ops.interface import Activation, LowRank, PackedWeight
from jaxserve.ops.quantize import to_int8

_ACTIVATIONS = {"silu": 0, "gelu": 1}  # As in kernels/block.h.


@dataclass(frozen=True)
class CpuDense:
    kernels: Kernels
    name: str = "cpu"
    float32_products = True

    def pack(
        self, *matrices: Array, gated: bool = False, int8: bool = False, across: str | None = None
    ) -> PackedWeight:
        inputs = matrices[0].shape[1]
        for matrix in matrices:
            if matrix.dtype != jnp.bfloat16:
                raise ValueError(f"the CPU kernels need bfloat16 weights, not {matrix.dtype}")
            check_shape("a fused matrix", matrix, len(matrices[0] if gated else matrix), inputs)
        fused = layout.fuse_outputs([layout.bits(matrix) for matrix in matrices], gated)
        fused, scales = to_int8(fused.view(jnp.bfloat16), across) if int8 else (fused, None)
        data, outputs = layout.pair_inputs(fused), tuple(map(len, matrices))
        return PackedWeight(data, outputs, inputs, gated, matrices[0].dtype, scales)

    def unpack(self, weight: PackedWeight) -> tuple[Array, ...]:
        fused = layout.unpair_inputs(weight.data, weight.inputs)
        if weight.scales is None:
            fused = fused.view(jnp.bfloat16)
        else:
            fused = (fused.astype(jnp.float32) * weight.scales[..., None]).astype(jnp.bfloat16)
        return tuple(layout.split_outputs(fused, weight.outputs, weight.gated))

    def pack_factors(self, pairs: Sequence[tuple[Array, Array]], gated: bool = False) -> CpuFactors:
        return pack_factors(pairs, gated)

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
        check_shape("x", x, len(cos), x.shape[1], 2 * cos.shape[1])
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
            activation=np.int64(_ACTIVATIONS[activation]),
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
        return self.kernels.call("add_linear", result, *operands, in_place=True)

    def add_experts(
        self,
        residual: Array,
        x: Array,
        router_logits: Array,
        gate_up: PackedWeight,
        down: PackedWeight,
        live: Array,
        *,
        top_k: int,
        renormalize: bool,
    ) -> Array:
        experts = router_logits.shape[1]
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be from 1 to {experts}, not {top_k}")
        if any(weight.data.shape[:-4] != (experts,) for weight in (gate_up, down)):
            raise ValueError(f"the weights must be stacked along a first axis of {experts} experts")
        if down.gated or gate_up.outputs != (down.inputs, down.inputs):
            raise ValueError("down must be ungated, and take what gate_up gives")
        check_shape("router_logits", router_logits, len(x), experts)
        check_shape("residual", residual, len(x), *down.outputs)
        return self.kernels.call(
            "add_experts",
            ShapeDtypeStruct(residual.shape, jnp.float32),
            residual.astype(jnp.float32),
            _left_side(x, gate_up, gated=True),
            router_logits.astype(jnp.float32),
            live,
            *_arrays(gate_up),
            *_arrays(down),
            in_place=True,
            top_k=np.int64(top_k),
            renormalize=renormalize,
        )

    def logits(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        (size,) = weight.outputs
        result = ShapeDtypeStruct((len(x), size), jnp.float32)
        return self.kernels.call("logits", result, *_product(x, weight, live))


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
    return [weight.data] if weight.scales is None else [weight.data, weight.scales]
