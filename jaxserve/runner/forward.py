"""A step's first launch: the decoder over one flat batch."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.cache.layer_groups import place_layers
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Place
from jaxserve.ops.interface import AttentionOps, LayerKV, RaggedBatch
from jaxserve.ops.rotary import Rotary
from jaxserve.runner.adapters import Factors, lora_of
from jaxserve.runner.batch import BatchLayout
from jaxserve.runner.model import Model
from jaxserve.runner.rows import Rows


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


class Activations(NamedTuple):
    """What a forward launch leaves on the device for the rest of its step.

    It has room for the largest batch, so that no later program depends on the token bucket.
    """

    hidden: Array
    aux_states: Array
    """The inputs of the model's `aux_layers`, side by side."""
    token_ids: Array
    rows: Array
    positions: Array
    logit_indices: Array
    depths: Array
    num_logits: Array

    @staticmethod
    def blank(model: Model) -> "Activations":
        size, width = model.limits.max_num_batched_tokens, model.spec.hidden_size
        states = [
            jnp.zeros((size, count * width), jnp.float32) for count in (1, len(model.aux_layers))
        ]
        return Activations._make(
            [*states, *(jnp.zeros(shape, jnp.int32) for shape in (*[size] * 5, ()))]
        )


def forward(
    model: Model,
    size: int,
    packed: Array,
    weights: list[Array],
    adapters: Factors,
    kv: list[LayerKV],
    rows: Rows,
    activations: Activations,
) -> tuple:
    with jax.named_scope("unpack"):
        batch = BatchLayout(size, model.limits).view(packed)
        live, num_logits = batch.counts
        rows = rows.with_new_blocks(batch.rows, batch.new_block_columns, batch.new_blocks)
        lengths = jnp.diff(batch.query_starts)
        kv_lens = jnp.where(lengths > 0, rows.num_computed[batch.rows] + lengths, 0)
        ragged = RaggedBatch(rows.page_table[batch.rows], kv_lens, batch.query_starts)

        token_rows = batch.rows[batch.owners]
        in_row = rows.tokens[token_rows, jnp.maximum(-batch.token_ids, 0)]
        token_ids = jnp.where(batch.token_ids < 0, in_row, batch.token_ids)
        positions, slots = locate_tokens(ragged, batch.owners, model.limits.block_size)
        attends = [PagedAttend(model.backend.attention, ragged, slots)]
        if model.window_groups:
            rows = rows.with_new_columns(
                batch.window_rows, batch.window_columns, batch.window_blocks
            )
        for group in range(model.window_groups):
            own = ragged._replace(page_table=rows.window_tables[batch.rows, group])
            _, slots = locate_tokens(own, batch.owners, model.limits.block_size)
            attends.append(PagedAttend(model.backend.attention, own, slots))

    placed = place_layers(model.spec.caches, model.window_groups)
    places = [Place(pool, attends[group]) for group, pool in placed]
    lora = lora_of(adapters, rows.adapter_slots[token_rows])
    context = ForwardContext(attends[0], positions, live)
    hidden, kv, layer_inputs = model.decoder(weights)(token_ids, kv, context, places, lora)

    num_computed = rows.num_computed.at[batch.rows].set(kv_lens, mode="drop")
    rows = rows._replace(num_computed=num_computed)
    aux_states = jnp.hstack([hidden[:, :0], *(layer_inputs[layer] for layer in model.aux_layers)])
    latest = Activations(
        hidden,
        aux_states,
        token_ids,
        token_rows,
        positions,
        batch.logit_indices,
        batch.depths,
        num_logits,
    )
    return kv, rows, jax.tree.map(_overwrite_start, activations, latest), None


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
