"""Keeps a head's KV abreast of the target's.

After each step, every token that the target computed gets its keys and values, in the same slot of
the head's own pool. That takes projections only, so it is cheap enough to do while no drafts are
wanted, and prefix hits serve both pools.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.layers.decoder import Decoder
from jaxserve.ops.backend import Backend
from jaxserve.runner import Runner
from jaxserve.runner.admission import with_block_copied
from jaxserve.runner.batch import LAST_TOKEN, BatchLayout
from jaxserve.runner.executor import Program
from jaxserve.runner.forward import PagedAttend, paged_context
from jaxserve.runner.model import Model
from jaxserve.runner.sizing import DrafterRequirements
from jaxserve.runner.state import FIRST_DRAFT, DeviceState
from jaxserve.scheduler import ScheduledChunk, StepPlan
from jaxserve.speculation.drafter import Drafter, DrafterFactory, Target
from jaxserve.speculation.heads.head import Head, HeadLayout
from jaxserve.weights.loading import load_whole, place


class HeadDrafter(Drafter, ABC):
    kv_lookahead = 0
    cached_pools = ("draft_kv",)

    @classmethod
    def factory(cls, target: Target, layout: HeadLayout) -> DrafterFactory:
        requirements = DrafterRequirements(
            num_parameters=sum(map(math.prod, layout.outline.shapes.values())),
            spec=layout.spec,
            aux_layers=layout.aux_layers,
            kv_lookahead=cls.kv_lookahead,
        )
        backend = target.backend_for(layout.kernels_of or layout.spec)
        build = partial(cls, layout, backend, target.config.seed or 0)
        return DrafterFactory(
            build=build, requirements=requirements, facts=(cls, layout.outline, backend)
        )

    def __init__(self, layout: HeadLayout, backend: Backend, seed: int, runner: Runner) -> None:
        executor, limits, outline = runner.executor, runner.model.limits, layout.outline
        create, read = partial(outline.load, backend.dense), layout.read
        module = load_whole(create, outline.parameters, read, backend.dtype, executor.mesh, seed)
        leaves, structure = jax.tree.flatten(module)
        self._runner, self._model = runner, Model(layout.spec, backend, limits, structure)
        self._share = layout.share_of(runner.model.spec)

        columns = None if layout.columns is None else place(layout.columns, executor.sharding)
        executor.state = executor.state._replace(draft_weights=leaves, draft_columns=columns)
        states = limits.max_num_seqs, layout.spec.hidden_size
        executor.declare(
            "draft_kv",
            lambda: {
                "draft_kv": self._model.allocate_kv(),
                "draft_states": jnp.zeros(states, jnp.float32),
            },
        )
        self._launch_draft = executor.add("draft", self._drafting_program())
        self._launch_context = executor.add(
            "draft_context",
            Program(
                self._write_context,
                idle_payloads={size: self._pack([], size) for size in runner.token_buckets.sizes},
                reads=("weights", "draft_weights", "activations", "rows"),
                updates=("draft_kv", "draft_states"),
            ),
        )
        self._copy_block = executor.add(
            "draft_copy_block",
            Program(_copy_block, {1: np.zeros(2, np.int32)}, updates=("draft_kv",)),
        )

    @abstractmethod
    def _drafting_program(self) -> Program[np.ndarray]: ...

    @abstractmethod
    def _drafting_launches(
        self, chunks: Sequence[ScheduledChunk]
    ) -> Iterable[tuple[int, np.ndarray]]:
        """The size and payload of each."""

    def propose(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            if admission.copy_block:
                self._copy_block(1, np.array(admission.copy_block, np.int32))
        if drafting := [chunk for chunk in plan.chunks if chunk.drafts]:
            for size, payload in self._drafting_launches(drafting):
                self._launch_draft(size, payload)

    def observe(self, plan: StepPlan) -> None:
        size = self._runner.token_buckets.fit(sum([chunk.length for chunk in plan.chunks]))
        self._launch_context(size, self._pack(plan.chunks, size))

    def _pack(self, chunks: Sequence[ScheduledChunk], size: int) -> tuple[np.ndarray, np.ndarray]:
        """The step's batch, and the token that follows each sequence's share of it."""
        following = np.zeros(min(size, self._model.limits.max_num_seqs), np.int32)
        following[: len(chunks)] = [
            LAST_TOKEN if chunk.is_sampled else chunk.sequence.token_ids[chunk.start + chunk.length]
            for chunk in chunks
        ]
        return self._runner.layouts[size].pack(chunks), following

    def _modules(self, state: DeviceState) -> tuple[Head, Decoder]:
        """The head, and its target."""
        head = jax.tree.unflatten(self._model.structure, state.draft_weights)
        return head, self._runner.model.decoder(state.weights)

    def _write_context(
        self, size: int, payload: tuple[np.ndarray, np.ndarray], state: DeviceState
    ) -> tuple[DeviceState, None]:
        """Position i pairs the target's states there with token i + 1."""
        model, rows, activations = self._model, state.rows, state.activations
        (head, target), (packed, known) = self._modules(state), payload
        batch = BatchLayout(size, model.limits).on_device(packed)
        is_live, last = jnp.diff(batch.query_starts) > 0, batch.query_starts[1:] - 1
        kv_lens = jnp.where(is_live, activations.positions[last] + 1, 0)
        context = paged_context(model, batch, rows, kv_lens)

        # The slots of rejected drafts, which follow the last kept, will be written again.
        last_kept = jnp.where(is_live, last - (kv_lens - rows.num_computed[batch.rows]), size)
        following = jnp.where(known < 0, rows.tokens[batch.rows, FIRST_DRAFT - 1], known)
        next_ids = jnp.roll(activations.token_ids[:size], -1)
        next_ids = next_ids.at[last_kept].set(following, mode="drop")
        aux_states = activations.aux_states[:size]
        if head.reads_normed:
            aux_states = target.ends.norm(aux_states, context.live).astype(jnp.float32)
        own_states = head.start(aux_states, context.live)
        new = head.keys_and_values(head.vocabulary.embed(next_ids, target), own_states, context)

        write, slots = model.backend.attention.write_kv, cast(PagedAttend, context.attend).slots
        kv = [write(pool, *pair, slots) for pool, pair in zip(state.draft_kv, new, strict=True)]
        latest = own_states[last_kept].astype(jnp.float32)
        states = state.draft_states.at[batch.rows].set(latest, mode="drop")
        return state._replace(draft_kv=kv, draft_states=states), None


def _copy_block(size: int, blocks: np.ndarray, state: DeviceState) -> tuple[DeviceState, None]:
    return state._replace(draft_kv=with_block_copied(state.draft_kv, blocks)), None
