"""Recurrent layers on the CPU kernels."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxserve.ops.cpu.library import Kernels, check_shape
from jaxserve.ops.interface import RowBatch, Writes


@dataclass(frozen=True)
class CpuRecurrence:
    kernels: Kernels
    name: str = "cpu"

    def convolve(
        self, windows: Array, x: Array, taps: Array, bias: Array | None, batch: RowBatch, silu: bool
    ) -> tuple[Array, Array]:
        _, size, channels = windows.shape
        check_shape("x", x, len(x), channels)
        check_shape("taps", taps, min(len(taps), size + 1), channels)
        biases = [] if bias is None else [bias.reshape(channels).astype(jnp.bfloat16)]
        results = [ShapeDtypeStruct(array.shape, jnp.float32) for array in (windows, x)]
        operands = (
            x.astype(jnp.float32),
            taps.astype(jnp.bfloat16),
            jnp.stack(batch, axis=1),
            *biases,
        )
        windows, out = self.kernels.call(
            "convolve", results, windows, *operands, in_place=1, silu=silu
        )
        return out, windows

    def scan(
        self,
        matrices: Array,
        queries: Array,
        writes: Writes,
        batch: RowBatch,
        is_delta: bool,
        max_drafts: int,
    ) -> tuple[Array, Array]:
        (_, heads, key_dim, value_dim), (tokens, key_heads, _) = matrices.shape, queries.shape
        if heads % key_heads:
            raise ValueError(f"{heads} heads can't share {key_heads} key heads")
        check_shape("queries", queries, tokens, key_heads, key_dim)
        check_shape("keys", writes.keys, *queries.shape)
        check_shape("values", writes.values, tokens, heads, value_dim)
        check_shape("log_decays", writes.log_decays, tokens, heads)
        check_shape("rates", writes.rates, tokens, heads)
        results = [
            ShapeDtypeStruct(array.shape, jnp.float32) for array in (matrices, writes.values)
        ]
        operands = *(x.astype(jnp.float32) for x in (queries, *writes)), jnp.stack(batch, axis=1)
        matrices, out = self.kernels.call(
            "scan", results, matrices, *operands, in_place=1, is_delta=is_delta
        )
        return out, matrices

    def save(
        self, pools: list[Array], states: list[Array], row: Array, blocks: Array
    ) -> list[Array]:
        return self._copy(pools, states, row, blocks, saves=True)

    def restore(
        self, states: list[Array], pools: list[Array], row: Array, blocks: Array
    ) -> list[Array]:
        return self._copy(states, pools, row, blocks, saves=False)

    def _copy(
        self, targets: list[Array], sources: list[Array], row: Array, blocks: Array, saves: bool
    ) -> list[Array]:
        results = [ShapeDtypeStruct(array.shape, array.dtype) for array in targets]
        operands = *targets, *sources, row, blocks
        return list(
            self.kernels.call("copy_state", results, *operands, in_place=len(targets), saves=saves)
        )
