"""Recurrent layers' state in the rows, and how a step's drafts join it.

A matrix can't be rolled back. So `forward` stores it as of a sequence's last known token, and keeps
what each draft would write. Once `sample` has counted the accepted drafts, `absorb` writes those.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.interface import RecurrenceOps, RowBatch, Writes
from jaxserve.runner.batch import Batch
from jaxserve.runner.model import Model
from jaxserve.runner.state import NO_ROW, DeviceState, LayerState


def blank_states(model: Model) -> list[LayerState]:
    """One device's."""
    limits, states = model.limits, []

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.float32)

    for own in model.spec.device_states.values():
        heads, count = own.value_heads, limits.max_logits
        windows = zeros(limits.max_num_seqs, own.window(limits.max_drafts), own.channels)
        matrices = drafted = None
        if heads:
            matrices = zeros(limits.max_num_seqs, heads, own.key_dim, own.value_dim)
        if heads and limits.max_drafts:
            keys, values = (
                zeros(count, own.key_heads, own.key_dim),
                zeros(count, heads, own.value_dim),
            )
            drafted = Writes(keys, values, zeros(count, heads), zeros(count, heads))
        states.append(LayerState(windows, matrices, drafted))
    return states


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowRecur:
    """The engine's `Recur`."""

    ops: RecurrenceOps = field(metadata={"static": True})
    max_drafts: int = field(metadata={"static": True})
    batch: RowBatch
    logit_indices: Array

    @staticmethod
    def of(model: Model, batch: Batch[Array], kv_lens: Array) -> "RowRecur":
        lengths, max_drafts = jnp.diff(batch.query_starts), model.limits.max_drafts
        kept = lengths
        if max_drafts:
            owners = batch.owners[batch.logit_indices]
            kept = lengths - jnp.zeros_like(lengths).at[owners].max(batch.depths)
        rows = RowBatch(batch.rows, batch.query_starts[:-1], lengths, kept, kv_lens - lengths)
        logit_indices = batch.logit_indices[: model.limits.max_logits]
        return RowRecur(model.backend.recurrence, max_drafts, rows, logit_indices)

    def convolve(
        self, state: LayerState, x: Array, taps: Array, bias: Array | None, silu: bool
    ) -> tuple[Array, LayerState]:
        mixed, windows = self.ops.convolve(state.windows, x, taps, bias, self.batch, silu)
        return mixed, state._replace(windows=windows)

    def scan(
        self, state: LayerState, queries: Array, writes: Writes, is_delta: bool
    ) -> tuple[Array, LayerState]:
        def keep(buffer: Array, new: Array) -> Array:
            return buffer.at[: len(self.logit_indices)].set(
                new[self.logit_indices].astype(buffer.dtype)
            )

        assert state.matrices is not None
        read, matrices = self.ops.scan(
            state.matrices, queries, writes, self.batch, is_delta, self.max_drafts
        )
        drafted = state.drafted and jax.tree.map(keep, state.drafted, writes)
        return read, state._replace(matrices=matrices, drafted=drafted)


def absorb(
    model: Model, size: int, stops_at_a_block: np.ndarray, state: DeviceState
) -> tuple[DeviceState, None]:
    """Writes the accepted drafts of `size` rows of logits. It may stop short, for a snapshot."""
    activations, rows, index = state.activations, state.rows, jnp.arange(size, dtype=jnp.int32)
    tokens = activations.logit_indices[:size]
    is_known = (activations.depths[:size] == 0) & (index < activations.num_logits)
    row = jnp.where(is_known, activations.rows[tokens], NO_ROW)
    begin, end = rows.num_absorbed[row], rows.num_computed[row]
    end = jnp.where(
        stops_at_a_block, jnp.minimum(end, begin + -begin % model.limits.block_size), end
    )
    lengths = jnp.where(is_known, end - begin, 0)
    # A sequence's drafts are the rows after its known token's.
    batch = RowBatch(row, index + begin - activations.positions[tokens], lengths, lengths, begin)

    states = []
    for layer, own in zip(state.states, model.spec.device_states.values(), strict=True):
        if layer.matrices is not None and layer.drafted:
            writes = jax.tree.map(lambda buffer: buffer[:size], layer.drafted)
            _, matrices = model.backend.recurrence.scan(
                layer.matrices, writes.keys, writes, batch, own.is_delta, max_drafts=size
            )
            layer = layer._replace(matrices=matrices)
        states.append(layer)
    rows = rows._replace(num_absorbed=rows.num_absorbed.at[row].set(end, mode="drop"))
    return state._replace(states=states, rows=rows), None
