"""Gives an admitted sequence's row its steering vectors and its logits processors' states."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.requests.hook_choices import Arguments
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import NO_ROW, DeviceState, Part
from jaxserve.sampling.processors import ProcessorRows
from jaxserve.sampling.tracing import Processor, State
from jaxserve.scheduler import Admission, Sequence

_REPLAYED_AT_ONCE = 256  # In tokens.
_UPDATES: tuple[Part, ...] = ("processors",)


class _Start(NamedTuple):
    row: np.ndarray  # int32
    is_on: np.ndarray  # bool[processors]
    arguments: list[Arguments]


class SteeringLoader:
    def __init__(self, executor: Executor, model: Model) -> None:
        shape = len(model.hooks.steering_layers), model.spec.hidden_size
        self._zeros = np.zeros(shape, np.float32)
        self._used_rows: set[int | None] = set()
        idle = np.array(NO_ROW, np.int32), self._zeros
        self._steer = executor.add("steer", Program(_steer, {1: idle}, updates=("steering",)))

    def admit(self, admissions: list[Admission]) -> None:
        for sequence, *_ in admissions:
            row, vectors = sequence.row, sequence.hooks.steering
            if vectors is not None:
                self._used_rows.add(row)
                self._steer(1, (np.array(row, np.int32), vectors))
            elif row in self._used_rows:
                self._used_rows.remove(row)
                self._steer(1, (np.array(row, np.int32), self._zeros))


class ProcessorLoader:
    def __init__(self, executor: Executor, model: Model) -> None:
        self._processors = processors = model.hooks.processors
        self._used_rows: set[int | None] = set()
        start = Program(partial(_start, processors), {1: self._pack(NO_ROW, {})}, (), _UPDATES)
        idle = {_REPLAYED_AT_ONCE: _pack_replay(NO_ROW, [])}
        self._start = executor.add("start_processors", start)
        self._replay = executor.add(
            "replay_processors", Program(partial(_replay, processors), idle, (), _UPDATES)
        )

    def admit(self, admissions: list[Admission]) -> None:
        for sequence, *_ in admissions:
            if sequence.hooks.arguments:
                self._used_rows.add(sequence.row)
                self._load(sequence)
            elif sequence.row in self._used_rows:
                self._used_rows.remove(sequence.row)
                self._start(1, self._pack(sequence.row, {}))

    def _load(self, sequence: Sequence) -> None:
        """A preempted sequence has lost its states, which follow from its reply so far."""
        self._start(1, self._pack(sequence.row, sequence.hooks.arguments))
        for first in range(sequence.prompt_len, len(sequence.token_ids), _REPLAYED_AT_ONCE):
            token_ids = list(sequence.token_ids[first : first + _REPLAYED_AT_ONCE])
            self._replay(_REPLAYED_AT_ONCE, _pack_replay(sequence.row, token_ids))

    def _pack(self, row: int | None, chosen: dict[str, Arguments]) -> _Start:
        is_on = np.array([own.name in chosen for own in self._processors])
        arguments = [chosen.get(own.name, own.defaults) for own in self._processors]
        return _Start(np.array(row, np.int32), is_on, arguments)


def _pack_replay(row: int | None, token_ids: list[int]) -> np.ndarray:
    padding = [0] * (_REPLAYED_AT_ONCE - len(token_ids))
    return np.array([row, len(token_ids), *token_ids, *padding], np.int32)


def _steer(
    size: int, payload: tuple[np.ndarray, np.ndarray], state: DeviceState
) -> tuple[DeviceState, None]:
    row, vectors = payload
    return state._replace(steering=state.steering.at[row].set(vectors, mode="drop")), None


def _start(
    processors: tuple[Processor, ...], size: int, start: _Start, state: DeviceState
) -> tuple[DeviceState, None]:
    states = [own.init(given) for own, given in zip(processors, start.arguments, strict=True)]
    return _with_row(state, start.row, ProcessorRows(jnp.asarray(start.is_on), states)), None


def _replay(
    processors: tuple[Processor, ...], size: int, payload: np.ndarray, state: DeviceState
) -> tuple[DeviceState, None]:
    packed = jnp.asarray(payload)
    row, count, token_ids = packed[0], packed[1], packed[2:]

    def take(index: Array, states: list[State]) -> list[State]:
        pairs = zip(processors, states, strict=True)
        return [processor.update(own, token_ids[index]) for processor, own in pairs]

    is_on, states = jax.tree.map(lambda leaf: leaf[row], state.processors)
    return _with_row(state, row, ProcessorRows(is_on, lax.fori_loop(0, count, take, states))), None


def _with_row(state: DeviceState, row: Array | np.ndarray, new: ProcessorRows) -> DeviceState:
    rows = jax.tree.map(lambda a, b: a.at[row].set(b, mode="drop"), state.processors, new)
    return state._replace(processors=rows)
