"""Times several launches in turns, so that a drifting clock or temperature touches all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

_TURN_SECONDS = 0.03  # Long enough to hide the first launch's latency and the final wait.


class Launch(NamedTuple):
    start: Callable[[], Any]
    """Queues the work, and returns its results without waiting."""
    wait: Callable[[Any], object] = jax.block_until_ready

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> Self:
        return cls(partial(jax.jit(function).lower(*arguments).compile(), *arguments))


class Timing(NamedTuple):
    seconds: float
    """The median of the rounds."""
    spread: float
    """From the fastest round to the slowest, as a share of the median."""


def time_in_turns(launches: Mapping[str, Launch], toy: bool) -> dict[str, Timing]:
    """Every launch has run once already."""
    counts = {
        name: 1 if toy else math.ceil(_TURN_SECONDS / _seconds_each(launch, 1))
        for name, launch in launches.items()
    }
    rounds: dict[str, list[float]] = {name: [] for name in launches}
    for _ in range(1 if toy else 7):
        for name, launch in launches.items():
            rounds[name].append(_seconds_each(launch, counts[name]))
    return {
        name: Timing(median := statistics.median(times), (max(times) - min(times)) / median)
        for name, times in rounds.items()
    }


def copy_bandwidth(toy: bool) -> float:
    """Bytes read and written in a second by a copy that is far larger than the card's cache."""
    source, copy = jnp.arange(2**10 if toy else 2**28, dtype=jnp.uint32), jax.jit(jnp.copy)
    copy(source).block_until_ready()
    timing = time_in_turns({"copy": Launch(lambda: copy(source))}, toy)["copy"]
    return 2 * source.nbytes / timing.seconds


def _seconds_each(launch: Launch, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        results = launch.start()
    launch.wait(results)
    return (time.perf_counter() - start) / count
