"""The dense layers on the CPU kernels. Activations are bfloat16, and sums float32."""

from dataclasses import dataclass
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.ops.cpu.library import Kernels, check_shape
from jaxserve.ops.interface import PackedWeight

_PANEL = 64  # The layout is described in kernels/matmul.h.


@dataclass(frozen=True)
class CpuDense:
    kernels: Kernels
    name: str = "cpu"

    def pack(self, *matrices: Array, gated: bool = False) -> PackedWeight:
        inputs = matrices[0].shape[1]
        for matrix in matrices:
            if matrix.dtype != jnp.bfloat16:
                raise ValueError(f"the CPU kernels need bfloat16 weights, not {matrix.dtype}")
            check_shape("a fused matrix", matrix, len(matrices[0] if gated else matrix), inputs)
        width = _PANEL // 2 if gated else _PANEL

        def panels_of(matrix: Array) -> Array:
            bits = jnp.pad(matrix.view(jnp.uint16), ((0, -len(matrix) % width), (0, inputs % 2)))
            return bits.reshape(len(bits) // width, width, -1, 2).swapaxes(1, 2)

        data = jnp.concatenate([panels_of(matrix) for matrix in matrices], axis=2 if gated else 0)
        return PackedWeight(data, tuple(map(len, matrices)), inputs, gated, matrices[0].dtype)

    def unpack(self, weight: PackedWeight) -> tuple[Array, ...]:
        if weight.gated:
            parts = jnp.split(weight.data, 2, axis=2)
        else:
            counts = (-(-size // _PANEL) for size in weight.outputs[:-1])
            parts = jnp.split(weight.data, list(accumulate(counts)))
        matrices = (part.swapaxes(1, 2).reshape(-1, 2 * part.shape[1]) for part in parts)
        return tuple(
            matrix[:size, : weight.inputs].view(jnp.bfloat16)
            for matrix, size in zip(matrices, weight.outputs, strict=True)
        )

    def embed(self, token_ids: Array, weight: PackedWeight) -> Array:
        rows = ShapeDtypeStruct((len(token_ids), weight.inputs), jnp.float32)
        return self.kernels.call("embed", rows, token_ids.astype(jnp.int32), weight.data)

    def rms_norm(self, x: Array, scale: Array, epsilon: float, live: Array) -> Array:
        check_shape("x", x, len(x), len(scale))
        normed = ShapeDtypeStruct(x.shape, jnp.bfloat16)
        operands = x.astype(jnp.float32), scale.astype(jnp.bfloat16), live
        return self.kernels.call("rms_norm", normed, *operands, epsilon=np.float32(epsilon))

    def rotate(self, x: Array, cos: Array, sin: Array, live: Array) -> Array:
        check_shape("x", x, len(cos), x.shape[1], 2 * cos.shape[1])
        check_shape("sin", sin, *cos.shape)
        x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
        return self.kernels.call("rotate", ShapeDtypeStruct(x.shape, x.dtype), x, cos, sin, live)

    def linear(self, x: Array, weight: PackedWeight, live: Array) -> tuple[Array, ...]:
        results = [ShapeDtypeStruct((len(x), size), jnp.bfloat16) for size in weight.outputs]
        return tuple(self.kernels.call("linear", results, *_factors(x, weight), live))

    def gated_linear(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        size, _ = weight.outputs
        result = ShapeDtypeStruct((len(x), size), jnp.bfloat16)
        return self.kernels.call("gated_linear", result, *_factors(x, weight, gated=True), live)

    def add_linear(self, residual: Array, x: Array, weight: PackedWeight, live: Array) -> Array:
        (size,) = weight.outputs
        check_shape("residual", residual, len(x), size)
        result = ShapeDtypeStruct(residual.shape, jnp.float32)
        operands = residual.astype(jnp.float32), *_factors(x, weight), live
        return self.kernels.call("add_linear", result, *operands, in_place=True)

    def logits(self, x: Array, weight: PackedWeight, live: Array) -> Array:
        (size,) = weight.outputs
        result = ShapeDtypeStruct((len(x), size), jnp.float32)
        return self.kernels.call("logits", result, *_factors(x, weight), live)


def _factors(x: Array, weight: PackedWeight, gated: bool = False) -> tuple[Array, Array]:
    if weight.gated != gated:
        raise ValueError(f"this product needs a weight packed with gated={gated}")
    check_shape("x", x, len(x), weight.inputs)
    x = x.astype(jnp.bfloat16)
    return jnp.pad(x, ((0, 0), (0, 1))) if weight.inputs % 2 else x, weight.data
