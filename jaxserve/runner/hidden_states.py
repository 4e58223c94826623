"""Final hidden states, for the few sequences that ask for them."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import DeviceState
from jaxserve.scheduler import StepPlan


class HiddenStates:
    def __init__(self, executor: Executor, model: Model, size: int) -> None:
        self._size = size
        idle = {size: np.zeros(size, np.int32)}
        program = Program(
            partial(_normed, model), idle, ("weights", "activations"), is_served=False
        )
        self._read = executor.add("hidden_states", program)

    def read(self, plan: StepPlan) -> list[Array]:
        """As `LaunchedStep.hidden_states` has them."""
        tokens: list[int] = []
        end = 0
        for chunk in plan.chunks:
            end += chunk.length
            if chunk.sequence.params.hidden_states and chunk.is_sampled:
                tokens += range(end - 1 - len(chunk.drafts), end)
        for sequence, _, length, offset in plan.scorings:
            if sequence.params.hidden_states and sequence.params.prompt_logprobs is not None:
                tokens += range(offset, offset + length)
        if not tokens:
            return []
        batches = np.array(tokens + [0] * (-len(tokens) % self._size), np.int32)
        return [self._read(self._size, batch) for batch in batches.reshape(-1, self._size)]


def _normed(
    model: Model, size: int, tokens: np.ndarray, state: DeviceState
) -> tuple[DeviceState, Array]:
    norm = model.decoder(state.weights).ends.norm
    return state, norm(state.activations.hidden[tokens], jnp.int32(size)).astype(jnp.float32)
