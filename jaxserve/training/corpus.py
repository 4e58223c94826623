"""The target's replies, with the hidden states that it had as it wrote them."""

import time
from collections import abc, defaultdict
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.startup import Started
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.scheduler import Sequence, StepPlan
from jaxserve.speculation.drafter import Drafter
from jaxserve.speculation.speculator import Speculator
from jaxserve.utils.progress import progress_bar


class Corpus(NamedTuple):
    """All the sequences end to end. Entry i is a position, and the token that follows it."""

    next_ids: Any
    positions: Any
    in_reply: Any
    aux_states: Any
    hidden: Any


class _Recorder(Drafter):
    """Stands where a drafter would, to copy out what one would read."""

    def __init__(self, started: Started) -> None:
        self._executor = started.engine.runner.executor
        self.states: dict[Sequence, list[np.ndarray]] = defaultdict(list)

    def has_guess(self, sequence: Sequence) -> bool:
        return False

    def observe(self, plan: StepPlan) -> None:
        activations = self._executor.state.activations
        count = sum(chunk.length for chunk in plan.chunks)
        states = np.hstack(
            [np.asarray(part)[:count] for part in (activations.aux_states, activations.hidden)]
        )
        for chunk in plan.chunks:
            own, states = states[: chunk.length], states[chunk.length :]
            if chunk.start == 0:  # Perhaps again, after preemption.
                self.states[chunk.sequence].clear()
            self.states[chunk.sequence].append(own.astype(jnp.bfloat16))


def record_replies(
    started: Started,
    prompts: abc.Sequence[list[int]],
    params: SamplingParams,
    seconds: float,
    most_bytes: int,
) -> Corpus:
    """Takes no new prompt after `seconds`, or once the corpus is that large.

    The engine has auxiliary layers, and no prefix cache: a hit would have no states.
    """
    engine, recorder = started.engine, _Recorder(started)
    unused = SpeculativeConfig(method="ngram", num_speculative_tokens=1)
    engine.speculator = Speculator(unused, recorder, engine.runner)
    model, deadline = engine.runner.model, time.monotonic() + seconds
    tokens_left = most_bytes // (2 * (len(model.aux_layers) + 1) * model.spec.hidden_size)
    remaining = list(reversed(prompts))
    with progress_bar("Writing replies", len(prompts)) as advance:
        while remaining or engine.has_work:
            while remaining and len(engine.scheduler.waiting) < 8:
                engine.add(
                    started.inputs.request({"prompt_token_ids": remaining.pop()}, params, "")
                )
            engine.step()
            stats = engine.take_stats()
            advance(len(stats.finished))
            tokens_left -= stats.step_tokens
            if tokens_left < 0 or time.monotonic() > deadline:
                remaining.clear()

    pieces = []
    while recorder.states:
        sequence, states = recorder.states.popitem()
        positions = np.arange(len(sequence.token_ids) - 1, dtype=np.int32)
        both = np.vstack(states)[: len(positions)]
        ids, in_reply = (
            np.array(sequence.token_ids[1:], np.int32),
            positions + 1 >= sequence.prompt_len,
        )
        pieces.append((ids, positions, in_reply, *np.hsplit(both, [-model.spec.hidden_size])))
    return Corpus._make(map(np.concatenate, zip(*pieces, strict=True)))
