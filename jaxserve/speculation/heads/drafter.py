"""Keeps a head's KV abreast of the target's.

After each step, every token that the target computed gets its keys and values, in the same slot of
the head's own pool. That takes projections only, so it is cheap enough to do while no drafts are
wanted, and prefix hits serve both pools.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.ops.backend import Backend
from jaxserve.ops.interface import LayerKV, RaggedBatch
from jaxserve.runner import Runner
from jaxserve.runner.batch import LAST_TOKEN, BatchLayout
from jaxserve.runner.executor import Command, Program
from jaxserve.runner.forward import Activations, PagedAttend, locate_tokens
from jaxserve.runner.model import Model
from jaxserve.runner.rows import FIRST_DRAFT, Rows, copy_block
from jaxserve.runner.sizing import DrafterRequirements
from jaxserve.scheduler import ScheduledChunk, StepPlan
from jaxserve.speculation.drafter import Drafter, DrafterFactory, Target
from jaxserve.speculation.heads.head import HeadLayout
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
        backend = target.backend_for(layout.spec)
        build = partial(cls, layout, backend, target.config.seed or 0)
        return DrafterFactory(
            build=build, requirements=requirements, facts=(cls, layout.outline, backend)
        )

    def __init__(self, layout: HeadLayout, backend: Backend, seed: int, runner: Runner) -> None:
        executor, limits, outline = runner.executor, runner.model.limits, layout.outline
        create, read = (
            partial(outline.load, backend.dense),
            layout.files.read if layout.files else None,
        )
        module = load_whole(create, outline.shapes, read, backend.dtype, executor.mesh, seed)
        leaves, structure = jax.tree.flatten(module)
        self._runner, self._model = runner, Model(layout.spec, backend, limits, structure)
        self._share = layout.share_of(runner.model.spec)

        columns = None if layout.columns is None else place(layout.columns, executor.sharding)
        executor.state["draft_weights"] = leaves, columns
        states = limits.max_num_seqs, layout.spec.hidden_size
        executor.declare(
            "draft_kv",
            lambda: {
                "draft_kv": self._model.allocate_kv(),
                "draft_states": jnp.zeros(states, jnp.float32),
            },
        )
        executor.programs |= {
            "draft": self._drafting_program(),
            "draft_context": Program(
                self._write_context,
                reads=("weights", "draft_weights", "activations", "rows"),
                updates=("draft_kv", "draft_states"),
                idle_payloads={size: self._pack([], size) for size in runner.token_buckets.sizes},
            ),
            "draft_copy_block": Program(
                copy_block, updates=("draft_kv",), idle_payloads={1: np.zeros(2, np.int32)}
            ),
        }

    @abstractmethod
    def _drafting_program(self) -> Program: ...

    @abstractmethod
    def _drafting_commands(self, chunks: Sequence[ScheduledChunk]) -> Iterable[Command]: ...

    def propose(self, plan: StepPlan) -> None:
        execute = self._runner.executor.execute
        for admission in plan.admissions:
            if admission.copy_block:
                execute(Command("draft_copy_block", 1, np.array(admission.copy_block, np.int32)))
        if drafting := [chunk for chunk in plan.chunks if chunk.drafts]:
            for command in self._drafting_commands(drafting):
                execute(command)

    def observe(self, plan: StepPlan) -> None:
        size = self._runner.token_buckets.fit(sum([chunk.length for chunk in plan.chunks]))
        self._runner.executor.execute(Command("draft_context", size, self._pack(plan.chunks, size)))

    def _pack(self, chunks: Sequence[ScheduledChunk], size: int) -> tuple[np.ndarray, np.ndarray]:
        """The step's batch, and the token that follows each sequence's share of it."""
        following = np.zeros(min(size, self._model.limits.max_num_seqs), np.int32)
        following[: len(chunks)] = [
            LAST_TOKEN if chunk.is_sampled else chunk.sequence.token_ids[chunk.start + chunk.length]
            for chunk in chunks
        ]
        return self._runner.layouts[size].pack(chunks), following

    def _unflatten(self, weights: tuple) -> tuple[Any, Array | None]:
        leaves, columns = weights
        return jax.tree.unflatten(self._model.structure, leaves), columns

    def _write_context(
        self,
        size: int,
        payload: tuple,
        target_weights: list[Array],
        weights: tuple,
        activations: Activations,
        rows: Rows,
        kv: list[LayerKV],
        states: Array,
    ) -> tuple:
        """Position i pairs the target's states there with token i + 1."""
        model, (module, _), (packed, following) = self._model, self._unflatten(weights), payload
        batch = BatchLayout(size, model.limits).view(packed)
        live, last = batch.counts[0], batch.query_starts[1:] - 1
        is_live = jnp.diff(batch.query_starts) > 0
        kv_lens = jnp.where(is_live, activations.positions[last] + 1, 0)
        ragged = RaggedBatch(rows.page_table[batch.rows], kv_lens, batch.query_starts)
        positions, slots = locate_tokens(ragged, batch.owners, model.limits.block_size)

        # The slots of rejected drafts, which follow the last kept, will be written again.
        last_kept = jnp.where(is_live, last - (kv_lens - rows.num_computed[batch.rows]), size)
        following = jnp.where(following < 0, rows.tokens[batch.rows, FIRST_DRAFT - 1], following)
        next_ids = (
            jnp.roll(activations.token_ids[:size], -1).at[last_kept].set(following, mode="drop")
        )
        embedded = module.vocabulary.embed(next_ids, self._runner.model.decoder(target_weights))
        state = module.start(activations.aux_states[:size], live)

        ops = model.backend.attention
        context = ForwardContext(PagedAttend(ops, ragged, slots), positions, live)
        layers = zip(kv, module.keys_and_values(embedded, state, context), strict=True)
        kv = [ops.write_kv(layer_kv, keys, values, slots) for layer_kv, (keys, values) in layers]
        return (
            kv,
            states.at[batch.rows].set(state[last_kept].astype(jnp.float32), mode="drop"),
            None,
        )
