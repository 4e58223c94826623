"""Drafts one token a pass, each from the head's own state of the pass before: EAGLE-3 and MTP."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxserve.layers.context import ForwardContext
from jaxserve.runner.executor import Program
from jaxserve.runner.state import FIRST_DRAFT, DeviceState
from jaxserve.scheduler import ScheduledChunk
from jaxserve.speculation.heads.drafter import HeadDrafter
from jaxserve.speculation.passes import Pass, draw_drafts, passes


class ChainedDrafter(HeadDrafter):
    kv_lookahead = 1

    def cost(self, num_drafts: int) -> float:
        return num_drafts * self._share

    def _drafting_program(self) -> Program[np.ndarray]:
        sizes = self._runner.sequence_buckets.sizes
        return Program(
            self._draft,
            idle_payloads={size: Pass.pack([], size) for size in sizes},
            reads=("weights", "draft_weights", "draft_columns", "settings"),
            updates=("draft_kv", "draft_states", "rows"),
        )

    def _drafting_launches(
        self, chunks: Sequence[ScheduledChunk]
    ) -> Iterable[tuple[int, np.ndarray]]:
        return passes(chunks, self._runner.sequence_buckets)

    def _draft(
        self, size: int, payload: np.ndarray, state: DeviceState
    ) -> tuple[DeviceState, None]:
        model, own = self._model, Pass.on_device(payload)
        (head, target), rows = self._modules(state), own.with_its_blocks(state.rows)
        kv_lens = rows.num_computed[own.rows] + own.depth
        attend, positions, _ = own.attend_last(model, rows, kv_lens, width=1, most=1)
        embedded = head.vocabulary.embed(rows.tokens[own.rows, FIRST_DRAFT - 1 + own.depth], target)
        context = ForwardContext(attend, positions, own.live)
        normed, latest, kv = head(embedded, state.draft_states[own.rows], state.draft_kv, context)
        logits = head.vocabulary.logits(normed, target, state.draft_columns, own.live)
        states = state.draft_states.at[own.rows].set(latest.astype(jnp.float32), mode="drop")
        rows = draw_drafts(model, logits, own.rows, own.depth, own.live, state.settings, rows)
        return state._replace(draft_kv=kv, draft_states=states, rows=rows), None
