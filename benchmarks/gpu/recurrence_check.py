"""The recurrence's kernels against a float64 loop at real shapes, and their speed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from benchmarks.gpu.harness import Row, Setup
from benchmarks.gpu.timing import Launch, time_in_turns
from jaxserve.cache.spec import RecurrentState
from jaxserve.ops.checks.recurrence_case import MAX_DRAFTS, RecurrenceCase
from jaxserve.ops.pallas import PallasRecurrence

SHAPES = {
    "Qwen3.5-35B": RecurrentState(0, 0, 16, 32, 128, 128, is_delta=True),
    "Nemotron-3-Nano": RecurrentState(0, 0, 8, 64, 128, 64),
}
WORK = {"64 decodes": [1] * 64, "a prefill of 2,048, beside drafts": [2048, 4, 1]}
TOY_SHAPES, TOY_WORK = {"toy": RecurrentState(0, 0, 1, 1, 16, 16, is_delta=True)}, {"mixed": [9, 1]}
_TOLERANCE = 0.05  # The chunks' products are in TF32. A wrong token gives about 1.
_LAYERS = 8


def check(setup: Setup) -> Iterator[Row]:
    ops = PallasRecurrence(interpret=setup.toy)
    for model, state in (TOY_SHAPES if setup.toy else SHAPES).items():
        for work, lengths in (TOY_WORK if setup.toy else WORK).items():
            case = RecurrenceCase.random(lengths, state)
            row: Row = {"name": f"{model}, {work}", "error": (error := case.error(ops))}
            if not error <= _TOLERANCE:
                yield row | {"fault": f"it differs from the reference by {error:.3g}"}
            else:
                yield row | {"us": round(_seconds(ops, case, setup) * 1e6, 1)}


def _seconds(ops: PallasRecurrence, case: RecurrenceCase, setup: Setup) -> float:
    """For one layer. The first of each launch also copies the matrices, which aren't donated."""
    scan = partial(ops.scan, is_delta=case.is_delta, max_drafts=MAX_DRAFTS)

    def layers(matrices: jax.Array, *operands: Any) -> jax.Array:
        for _ in range(_LAYERS):
            _, matrices = scan(matrices, *operands)
        return matrices

    operands = jax.device_put((case.matrices, case.queries, case.writes, case.batch))
    launch = Launch.of(layers, *operands)
    launch.wait(launch.start())
    return time_in_turns({"kernel": launch}, setup.toy)["kernel"].seconds / _LAYERS
