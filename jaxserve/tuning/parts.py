"""Cuts from a trace the two parts that there is time to replay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.traces.trace import Entry

LEAST_REQUESTS = 4
_HELD_BACK = 1 / 3
_FREE_BATCH = 6  # About this many decodes take no longer than one.


class Speed(NamedTuple):
    """Of one request alone, in seconds a token."""

    prefill: float
    decode: float

    def alone(self, entry: Entry) -> float:
        return entry.input_length * self.prefill + entry.most_output * self.decode


def cut_parts(
    entries: Sequence[Entry], speed: Speed, seconds: float
) -> tuple[list[Entry], list[Entry]]:
    """The start of the trace to tune on, and the start of its last third to check on."""
    border = len(entries) - max(int(len(entries) * _HELD_BACK), LEAST_REQUESTS)
    return _opening(entries[:border], speed, seconds), _opening(entries[border:], speed, seconds)


def _opening(entries: Sequence[Entry], speed: Speed, seconds: float) -> list[Entry]:
    """Arrivals keep their gaps, but for those in which the server would long have been idle."""
    part: list[Entry] = []
    now = busy_until = idle_from = 0.0
    for before, entry in zip([entries[0], *entries], entries, strict=False):
        now = min(now + entry.seconds - before.seconds, max(idle_from, now))
        work = entry.input_length * speed.prefill + entry.most_output * speed.decode / _FREE_BATCH
        busy_until = max(busy_until, now) + work
        end = max(busy_until, now + speed.alone(entry))
        if end > seconds and len(part) >= LEAST_REQUESTS:
            break
        idle_from = max(idle_from, now + 2 * (end - now))
        part.append(replace(entry, seconds=now))
    return part
