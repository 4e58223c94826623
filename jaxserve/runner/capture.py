"""Reads the activations of chosen layers, for the tokens whose sequences ask for them."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import DeviceState
from jaxserve.scheduler import Sequence, StepPlan


class Captured(NamedTuple):
    sequence: Sequence
    is_sampled: bool
    """Whether these tokens' logits were drawn from. If not, they are the prompt's next."""
    rows: np.ndarray  # float32[tokens, the engine's activation layers, H]


class _Span(NamedTuple):
    sequence: Sequence
    is_sampled: bool
    tokens: range


class LaunchedCapture(NamedTuple):
    spans: list[_Span]
    batches: list[Array]

    def wait(self) -> Iterator[Captured]:
        rows, end = np.concatenate(self.batches), 0
        for sequence, is_sampled, tokens in self.spans:
            end += len(tokens)
            yield Captured(sequence, is_sampled, rows[end - len(tokens) : end])


class Capture:
    def __init__(self, executor: Executor, model: Model, size: int) -> None:
        self._size = size
        idle = {size: np.zeros(size, np.int32)}
        self._read = executor.add(
            "capture", Program(partial(_read, model), idle, ("weights", "captured"))
        )

    def launch(self, plan: StepPlan) -> LaunchedCapture | None:
        spans = [
            _Span(sequence, False, range(offset, offset + length))
            for sequence, _, length, offset in plan.scorings
            if sequence.hooks.prompt_layers
        ]
        end = 0
        for chunk in plan.chunks:
            end += chunk.length
            sequence, hooks = chunk.sequence, chunk.sequence.hooks
            ends_prompt = hooks.prompt_layers and chunk.start < sequence.prompt_len
            if chunk.is_sampled and (hooks.reply_layers or ends_prompt):
                spans.append(_Span(sequence, True, range(end - 1 - len(chunk.drafts), end)))
        if not spans:
            return None
        tokens = [token for span in spans for token in span.tokens]
        padded = np.array(tokens + [0] * (-len(tokens) % self._size), np.int32)
        batches = [self._read(self._size, batch) for batch in padded.reshape(-1, self._size)]
        for batch in batches:
            batch.copy_to_host_async()
        return LaunchedCapture(spans, batches)


def _read(
    model: Model, size: int, tokens: np.ndarray, state: DeviceState
) -> tuple[DeviceState, Array]:
    rows = state.captured[tokens]
    if model.hooks.activation_layers[-1] == model.spec.num_layers:
        normed = model.decoder(state.weights).ends.norm(rows[:, -1], jnp.int32(size))
        rows = rows.at[:, -1].set(normed.astype(jnp.float32))
    return state, rows
