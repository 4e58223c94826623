"""The sampling kernels against plain XLA: the same survivors, tokens and logprobs, and the time."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax

from benchmarks.gpu.harness import Row, Setup
from benchmarks.gpu.timing import Launch, time_in_turns
from jaxserve.ops.checks.choice_case import ChoiceCase
from jaxserve.ops.interface import ChoiceOps
from jaxserve.ops.pallas import PallasChoice
from jaxserve.ops.xla import XlaChoice

_CALLS = 16  # In each launch, since one call can take less time than Python takes to launch it.


class Case(NamedTuple):
    name: str
    live: int
    vocab_size: int = 128256
    padding: int = 0
    temperatures: tuple[float, ...] = (1, 0, 0.6, 2)


CASES = [
    Case("1 sampled row", 1),
    Case("37 mixed rows in 64, odd vocabulary", 37, 50257, padding=27),
    Case("256 greedy rows", 256, temperatures=(0,)),
    Case("256 sampled rows", 256, temperatures=(1,)),
]
TOY_CASES = [Case("toy", 7, 1100, padding=1)]


def check(setup: Setup) -> Iterator[Row]:
    kernel = PallasChoice(interpret=setup.toy)
    for case in TOY_CASES if setup.toy else CASES:
        data = ChoiceCase.random(case.live, case.vocab_size, case.padding, case.temperatures)
        counts = {
            "tokens": data.wrong_rows(kernel),
            "cut-offs": data.wrong_cutoffs(kernel),
            "logprobs": data.wrong_summaries(kernel),
        }
        if wrong := ", ".join(f"{count} rows' {what}" for what, count in counts.items() if count):
            yield {"name": case.name, "fault": f"{wrong} differ from XLA's"}
        else:
            yield {"name": case.name} | _time(kernel, data, setup.toy)


def _time(kernel: ChoiceOps, data: ChoiceCase, toy: bool) -> Row:
    # Separate copies, so that XLA can't fold the calls into one.
    copies = [jax.device_put(data, may_alias=False) for _ in range(1 if toy else _CALLS)]

    def launch_of(ops: ChoiceOps) -> Launch:
        start = partial(jax.jit(lambda cases: [ops.verify(*case) for case in cases]), copies)
        jax.block_until_ready(start())
        return Launch(start)

    timings = time_in_turns({"kernel": launch_of(kernel), "xla": launch_of(XlaChoice())}, toy)
    ours, xla = (timings[name].seconds / len(copies) for name in ("kernel", "xla"))
    return {"us": ours * 1e6, "xla_us": xla * 1e6, "speedup": xla / ours}
