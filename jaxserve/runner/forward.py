"""A step's first launch: the decoder over one flat batch."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.cache.layer_groups import place_layers
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Place
from jaxserve.ops.interface import AttentionOps, LayerKV, RaggedBatch
from jaxserve.ops.rotary import Rotary
from jaxserve.runner.adapters import lora_of
from jaxserve.runner.batch import Batch, BatchLayout
from jaxserve.runner.model import Model
from jaxserve.runner.state import Activations, DeviceState, Rows, with_new_blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttend:
    ops: AttentionOps = field(metadata={"static": True})
    batch: RaggedBatch
    slots: Array
    causal: bool = field(default=True, metadata={"static": True})

    def __call__(
        self,
        kv: LayerKV,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        rotary: Rotary,
        scale: float,
        window: int | None,
    ) -> tuple[Array, LayerKV]:
        queries, kv = self.ops.rotate_and_write(kv, queries, keys, values, rotary, self.slots)
        with jax.named_scope("attention"):
            attend = partial(self.ops.attend, scale=scale, window=window, causal=self.causal)
            return attend(queries, kv, self.batch), kv


def forward(
    model: Model, size: int, packed: np.ndarray, state: DeviceState
) -> tuple[DeviceState, None]:
    """Writes the batch's KV, advances its rows, and leaves its activations."""
    with jax.named_scope("unpack"):
        batch = BatchLayout(size, model.limits).on_device(packed)
        rows = with_new_blocks(state.rows, batch.new_blocks)
        kv_lens, token_rows = lengths_after(batch, rows), batch.rows[batch.owners]
        in_row = rows.tokens[token_rows, jnp.maximum(-batch.token_ids, 0)]
        token_ids = jnp.where(batch.token_ids < 0, in_row, batch.token_ids)
        contexts = [
            paged_context(model, batch, rows, kv_lens, group) for group in range(model.num_groups)
        ]

    placed = place_layers(model.spec.caches, model.num_groups)
    places = [Place(pool, contexts[group].attend) for group, pool in placed]
    lora = lora_of(state.adapters, rows.adapter_slots[token_rows])
    decoded = model.decoder(state.weights)(token_ids, state.kv, contexts[0], places, lora)

    aux_states = [decoded.layer_inputs[layer] for layer in model.aux_layers]
    latest = Activations(
        hidden=decoded.hidden,
        aux_states=jnp.hstack([decoded.hidden[:, :0], *aux_states]),
        token_ids=token_ids,
        rows=token_rows,
        positions=contexts[0].positions,
        logit_indices=batch.logit_indices,
        depths=batch.depths,
        num_logits=batch.num_logits[0],
    )
    activations = jax.tree.map(_overwrite_start, state.activations, latest)
    rows = rows._replace(num_computed=rows.num_computed.at[batch.rows].set(kv_lens, mode="drop"))
    return state._replace(kv=decoded.kv, rows=rows, activations=activations), None


def lengths_after(batch: Batch[Array], rows: Rows[Array]) -> Array:
    """Each sequence's computed length, with its tokens of this batch. Padding has 0."""
    lengths = jnp.diff(batch.query_starts)
    return jnp.where(lengths > 0, rows.num_computed[batch.rows] + lengths, 0)


def paged_context(
    model: Model, batch: Batch[Array], rows: Rows[Array], kv_lens: Array, group: int = 0
) -> ForwardContext:
    """For the layers of one group, on a batch whose sequences end at `kv_lens`."""
    ragged = RaggedBatch(rows.block_tables[batch.rows, group], kv_lens, batch.query_starts)
    positions, slots = locate_tokens(ragged, batch.owners, model.limits.block_size)
    attend = PagedAttend(model.backend.attention, ragged, slots)
    return ForwardContext(attend, positions, batch.num_tokens[0])


def locate_tokens(batch: RaggedBatch, owners: Array, block_size: int) -> tuple[Array, Array]:
    """Each token's position in its sequence, and its slot in the KV pool."""
    index = jnp.arange(len(owners), dtype=jnp.int32)
    is_live = index < batch.query_starts[-1]
    positions = jnp.where(is_live, (batch.kv_lens - batch.query_starts[1:])[owners] + index, 0)
    column, offset = jnp.divmod(positions, block_size)
    return positions, jnp.where(is_live, batch.page_table[owners, column] * block_size + offset, -1)


def _overwrite_start(buffer: Array, values: Array) -> Array:
    if buffer.ndim == 1:  # XLA would make this a plain copy, and leave it out of the CUDA graph.
        return jnp.pad(values, (0, len(buffer) - len(values)))
    return lax.dynamic_update_slice(buffer, values, (0,) * buffer.ndim)
