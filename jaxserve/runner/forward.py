"""A step's first launch: the decoder over one flat batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.cache.layer_groups import Seat
from jaxserve.layers.context import Attend, ForwardContext
from jaxserve.layers.decoder import Place
from jaxserve.ops.interface import AttentionOps, AttentionOptions, LayerKV, PageShape, RaggedBatch
from jaxserve.ops.rotary import Rotary
from jaxserve.runner.adapters import lora_of
from jaxserve.runner.batch import Batch, BatchLayout
from jaxserve.runner.images import with_images
from jaxserve.runner.model import Model
from jaxserve.runner.recurrent import RowRecur
from jaxserve.runner.spans import Spans
from jaxserve.runner.state import Activations, DeviceState, Rows, with_new_blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttend:
    ops: AttentionOps = field(metadata={"static": True})
    batch: RaggedBatch
    slots: Array
    causal: bool = field(default=True, metadata={"static": True})
    spans: Spans | None = None

    def __call__(
        self,
        kv: LayerKV,
        queries: Array,
        new: Sequence[Array],
        rotary: Rotary | None,
        options: AttentionOptions,
    ) -> tuple[Array, LayerKV]:
        if new:
            keys, values = new
            queries, kv = self.ops.rotate_and_write(kv, queries, keys, values, rotary, self.slots)
        elif rotary:
            queries = rotary(queries)
        with jax.named_scope("attention"):
            options = options._replace(causal=self.causal)
            attended = self.ops.attend(queries, kv, self.batch, options)
            if self.spans:
                table = self.batch.page_table
                attended = self.spans.attend_again(self.ops, attended, queries, kv, table, options)
            return attended, kv


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecutAttend:
    """For a layer whose pages are not of the pool's shape: each of the pool's is `parts` of its."""

    attend: PagedAttend
    parts: int = field(metadata={"static": True})
    own: PageShape = field(metadata={"static": True})
    pool: PageShape = field(metadata={"static": True})

    @staticmethod
    def of(attend: PagedAttend, seat: Seat, own: PageShape, pool: PageShape) -> "RecutAttend":
        batch = attend.batch._replace(page_table=attend.batch.page_table * seat.parts + seat.part)
        blocks, offsets = jnp.divmod(attend.slots, own.tokens)
        slots = jnp.where(blocks < 0, -1, (blocks * seat.parts + seat.part) * own.tokens + offsets)
        return RecutAttend(replace(attend, batch=batch, slots=slots), seat.parts, own, pool)

    def __call__(self, kv: LayerKV, *args: Any, **kwargs: Any) -> tuple[Array, LayerKV]:
        recut, num_blocks = self.attend.ops.recut, len(jax.tree.leaves(kv)[0])
        attended, kv = self.attend(recut(kv, num_blocks * self.parts, self.own), *args, **kwargs)
        return attended, recut(kv, num_blocks, self.pool)


def places_of(model: Model, contexts: Sequence[ForwardContext]) -> list[Place]:
    """For `Decoder`, from each group's context. The recurrent layers' states follow the pools."""
    spec, pool = model.spec, model.page
    places = [Place(None, contexts[0].attend)] * spec.num_layers
    seats = spec.layer_groups.seats(model.num_groups)
    for layer, cache in spec.device_pages.items():
        attend = cast(PagedAttend, contexts[seats[layer].group].attend)
        own = PageShape(pool.tokens, cache.kv_heads, cache.head_dim)
        recut: Attend = attend if own == pool else RecutAttend.of(attend, seats[layer], own, pool)
        places[layer] = Place(seats[layer].pool, recut)
    for index, layer in enumerate(
        spec.device_states, spec.layer_groups.num_pools(model.num_groups)
    ):
        places[layer] = Place(index, contexts[0].attend)
    return places


def forward(
    model: Model, size: int, packed: np.ndarray, state: DeviceState, span_length: int = 0
) -> tuple[DeviceState, None]:
    """Writes the batch's KV, advances its rows, and leaves its activations.

    With a `span_length`, each image has that many tokens, and they attend both ways.
    """
    with jax.named_scope("unpack"):
        batch = BatchLayout(size, model.limits).on_device(packed)
        rows = with_new_blocks(state.rows, batch.new_blocks)
        kv_lens, token_rows = lengths_after(batch, rows), batch.rows[batch.owners]
        in_row = rows.tokens[token_rows, jnp.maximum(-batch.token_ids, 0)]
        token_ids = jnp.where(batch.token_ids < 0, in_row, batch.token_ids)
        contexts = [
            paged_context(model, batch, rows, kv_lens, group) for group in range(model.num_groups)
        ]
        if span_length:
            spans = Spans.of(batch, contexts[0].positions, span_length)
            contexts = [
                own._replace(attend=replace(cast(PagedAttend, own.attend), spans=spans))
                for own in contexts
            ]

    places, context = places_of(model, contexts), contexts[0]
    if model.limits.has_image_positions:
        offsets = batch.rope_offsets.reshape(size, 3)
        context = context._replace(coordinates=context.positions[:, None] + offsets)
    if state.states:
        context = context._replace(recur=(recur := RowRecur.of(model, batch, kv_lens)))
        absorbed = recur.batch.positions + recur.batch.kept
        rows = rows._replace(
            num_absorbed=rows.num_absorbed.at[batch.rows].set(absorbed, mode="drop")
        )
    lora = lora_of(state.adapters, rows.adapter_slots[token_rows])
    additions = {
        layer: state.steering[token_rows, place]
        for place, layer in enumerate(model.hooks.steering_layers)
    }
    images = None
    if model.vision:
        images, additions = with_images(
            model.vision, state.image_cache, batch.image_rows, additions
        )
    decoded = model.decoder(state.weights)(
        token_ids, state.kv + state.states, context, places, lora, additions, images
    )
    if layers := model.hooks.activation_layers:
        captured = jnp.stack([decoded.layer_inputs[layer] for layer in layers], axis=1)
        state = state._replace(captured=_overwrite_start(state.captured, captured))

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
    kv, states = decoded.kv[: len(state.kv)], decoded.kv[len(state.kv) :]
    return state._replace(kv=kv, states=states, rows=rows, activations=activations), None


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
    is_long = rows.is_long[batch.rows[batch.owners]] if model.limits.short_context else None
    return ForwardContext(attend, positions, batch.num_tokens[0], is_long=is_long)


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
