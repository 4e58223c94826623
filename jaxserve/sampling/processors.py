"""Users' logits processors, over rows of logits. Each sequence's state lies in its row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.sampling.groups import fold_groups
from jaxserve.sampling.tracing import Processor, State

_HUGE = 1e30  # A temperature can still divide it.


class ProcessorRows(NamedTuple):
    is_on: Array  # bool[R, processors]
    states: list[State]
    """By processor, with a first axis of R. Each has taken all of its sequence's reply so far."""

    @staticmethod
    def blank(processors: Sequence[Processor], count: int) -> "ProcessorRows":
        states = [
            [jnp.zeros((count, *leaf.shape), leaf.dtype) for leaf in processor.shapes]
            for processor in processors
        ]
        return ProcessorRows(jnp.zeros((count, len(processors)), bool), states)


class Processing(NamedTuple):
    """Of one step. `row`, `inputs` and `depths` have an entry for each row of logits."""

    processors: Sequence[Processor]
    rows: ProcessorRows
    row: Array
    inputs: Array
    depths: Array
    max_drafts: int

    @property
    def is_processed(self) -> Array:
        return self.rows.is_on[self.row].any(axis=1)

    @jax.named_scope("process")
    def apply(self, logits: Array, group: Array) -> Array:
        """`logits` are those of the rows `group`."""
        for index, processor in enumerate(self.processors):
            is_on = self.rows.is_on[self.row[group], index]

            def processed(
                logits: Array, index: int = index, own: Processor = processor, is_on: Array = is_on
            ) -> Array:
                state = self._after_drafts(own, self.rows.states[index], group)
                changed = jax.vmap(own.apply)(state, logits)
                changed = jnp.where(changed > -_HUGE, jnp.minimum(changed, _HUGE), -jnp.inf)
                return jnp.where(is_on[:, None], changed, logits)

            logits = lax.cond(is_on.any(), processed, lambda logits: logits, logits)
        return logits

    def after(self, token_ids: Array, is_last: Array) -> ProcessorRows:
        """`is_last` marks the last row that each sequence keeps."""

        def advance(processor: Processor) -> Callable[[State, Array, Array], State]:
            def advance_group(stored: State, rows: Array, live: Array) -> State:
                group = jnp.minimum(rows, len(is_last) - 1)
                before = self._after_drafts(processor, stored, group)
                new = jax.vmap(processor.update)(before, token_ids[group])
                targets = jnp.where(rows == group, self.row[group], len(self.rows.is_on))
                return jax.tree.map(lambda a, b: a.at[targets].set(b, mode="drop"), stored, new)

            return advance_group

        is_chosen = is_last[:, None] & self.rows.is_on[self.row]
        states = [
            fold_groups(self.rows.states[index], is_chosen[:, index], advance(processor))
            for index, processor in enumerate(self.processors)
        ]
        return self.rows._replace(states=states)

    def _after_drafts(self, processor: Processor, stored: State, group: Array) -> State:
        """A row's token follows the drafts before it, so its state takes those in first."""
        state, depths = [leaf[self.row[group]] for leaf in stored], self.depths[group]
        if not self.max_drafts:
            return state

        def take_draft(depth: Array, state: State) -> State:
            def take(own: State, token_id: Array, is_taken: Array) -> State:
                new = processor.update(own, token_id)
                return jax.tree.map(lambda a, b: jnp.where(is_taken, a, b), new, own)

            return jax.vmap(take)(state, self.inputs[group - depths + depth], depth <= depths)

        return lax.fori_loop(1, depths.max() + 1, take_draft, state)
