"""Each attention kernel against dense attention in float64."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from benchmarks.gpu import machine
from benchmarks.gpu.accuracy import judge
from benchmarks.gpu.harness import Kernel, Row, Setup
from jaxserve.ops.checks.attention_case import AttentionCase
from jaxserve.ops.interface import AttentionOps, AttentionOptions, PageShape
from jaxserve.ops.pallas import PallasAttention
from jaxserve.ops.quantize import FP8

_RUNS = 20  # A race may show in only some.


class Case(NamedTuple):
    name: str
    query_lens: list[int]
    kv_lens: list[int]
    num_heads: int = 32
    page: PageShape = PageShape(16, 8, 128)
    window: int | None = None
    causal: bool = True
    stored_as: DTypeLike | None = None
    soft_cap: float | None = None
    has_sinks: bool = False


CASES = [
    # The interpreter can't see a missing fence, a refill under a running matmul or a wild TMA load.
    Case("NaN past the last key", [1, 1, 1, 70, 130], [1, 17, 65, 71, 257]),
    Case("refills in prefill", [1500, 700], [1500, 2100]),
    Case("refills in decode", [1] * 48, list(range(300, 1500, 25))),
    Case("wild pages beside short rows", [1, 3, 40, 1], [2, 16, 49, 900]),
    Case("one long decode, split", [1], [32768], 8, PageShape(16, 2, 128)),
    Case("a short turn on a long prefix, split", [40, 1], [32768, 900], 8, PageShape(16, 2, 128)),
    Case("head size 64, group 3", [1, 5, 300], [2000, 600, 300], 9, PageShape(32, 3, 64)),
    Case("group 1, window", [1, 200], [3000, 900], 4, PageShape(64, 4, 128), window=300),
    Case("head size 256, not causal", [1, 90], [700, 200], 8, PageShape(16, 1, 256), causal=False),
    Case("head size 256, window", [1, 300], [3000, 1500], 8, PageShape(16, 4, 256), window=1024),
    Case("int8, NaN scales", [1, 1, 70, 700], [17, 5000, 71, 1100], stored_as=np.int8),
    Case("int8, head size 64", [1, 300], [2000, 300], 9, PageShape(32, 3, 64), stored_as=np.int8),
    Case("fp8, NaN codes", [1, 1, 70, 700], [17, 5000, 71, 1100], stored_as=FP8),
    Case("fp8, head size 256", [1, 90], [900, 400], 8, PageShape(16, 4, 256), 300, stored_as=FP8),
    Case("sinks, split", [1, 40, 300], [9000, 5000, 300], 64, PageShape(16, 8, 64), has_sinks=True),
    Case("sinks, window", [1, 300], [900, 400], 64, PageShape(16, 8, 64), 128, has_sinks=True),
    Case("soft cap", [1, 300], [3000, 400], soft_cap=1.5),
    Case("head size 96, padded", [1, 300], [3000, 400], 32, PageShape(16, 32, 96)),
    Case("head size 512, on Triton", [1, 300], [9000, 400], 16, PageShape(16, 2, 512)),
    Case("group 12", [1, 4, 300], [3000, 500, 400], 96),
]
TOY_CASES = [Case("toy", [1, 3], [20, 3], 2, PageShape(16, 1, 64))]


def check(kernel: Kernel, setup: Setup) -> Iterator[Row]:
    if kernel not in machine.kernels(setup):
        yield {"name": "all cases", "skipped": "because this run leaves the kernel out"}
        return
    backend = PallasAttention(kernel, interpret=setup.toy)
    for case in TOY_CASES if setup.toy else CASES:
        yield {"name": case.name} | run_case(backend, case, 2 if setup.toy else _RUNS)


def run_case(backend: AttentionOps, case: Case, runs: int) -> Row:
    sizes = case.query_lens, case.kv_lens, case.num_heads, case.page
    data = AttentionCase.random(*sizes, stored_as=case.stored_as)
    sinks = np.linspace(-2, 6, case.num_heads, dtype=np.float32) if case.has_sinks else None
    options: dict[str, Any] = {"window": case.window, "causal": case.causal}
    options |= {"soft_cap": case.soft_cap, "sinks": sinks}
    compiled = jax.jit(partial(backend.attend, options=AttentionOptions(data.scale, **options)))
    arguments = jax.device_put(data.queries), data.stored_by(backend), data.batch
    first, *later = (np.asarray(compiled(*arguments))[: sum(case.query_lens)] for _ in range(runs))
    if unequal := sum(result.tobytes() != first.tobytes() for result in later):
        return {"fault": f"{unequal} of {runs} runs differ from the first"}
    return judge(first, data.expected(**options))
