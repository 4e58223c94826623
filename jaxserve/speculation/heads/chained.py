"""Drafts one token a pass, each from the head's own state of the pass before: EAGLE-3 and MTP."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.ops.interface import LayerKV
from jaxserve.runner.executor import Command, Program
from jaxserve.runner.rows import FIRST_DRAFT, Rows
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import ScheduledChunk
from jaxserve.speculation.heads.drafter import HeadDrafter
from jaxserve.speculation.passes import Pass, draw_drafts, pass_commands


class ChainedDrafter(HeadDrafter):
    kv_lookahead = 1

    def cost(self, num_drafts: int) -> float:
        return num_drafts * self._share

    def _drafting_program(self) -> Program:
        return Program(
            self._draft,
            reads=("weights", "draft_weights", "settings"),
            updates=("draft_kv", "draft_states", "rows"),
            idle_payloads={
                size: Pass.pack([], size) for size in self._runner.sequence_buckets.sizes
            },
        )

    def _drafting_commands(self, chunks: Sequence[ScheduledChunk]) -> Iterable[Command]:
        return pass_commands("draft", chunks, self._runner.sequence_buckets)

    def _draft(
        self,
        size: int,
        payload: Array,
        target_weights: list[Array],
        weights: tuple,
        settings: Settings,
        kv: list[LayerKV],
        states: Array,
        rows: Rows,
    ) -> tuple:
        model, target = self._model, self._runner.model.decoder(target_weights)
        (module, columns), own = self._unflatten(weights), Pass(*payload)
        rows = rows.with_new_blocks(own.rows, own.new_block_columns, own.new_blocks)
        kv_lens = rows.num_computed[own.rows] + own.depth
        attend, positions, _ = own.attend_last(model, rows, kv_lens, width=1, most=1)
        embedded = module.vocabulary.embed(
            rows.tokens[own.rows, FIRST_DRAFT - 1 + own.depth], target
        )
        context = ForwardContext(attend, positions, own.live)
        normed, state, kv = module(embedded, states[own.rows], kv, context)
        logits = module.vocabulary.logits(normed, target, columns, own.live)
        states = states.at[own.rows].set(state.astype(jnp.float32), mode="drop")
        return (
            kv,
            states,
            draw_drafts(model, logits, own.rows, own.depth, own.live, settings, rows),
            None,
        )
