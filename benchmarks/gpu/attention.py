"""Times attention: our kernels beside their rivals, or beside other tunings of themselves."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pallas_kernels
from benchmarks.gpu import contenders, machine
from benchmarks.gpu.accuracy import judge
from benchmarks.gpu.contenders import Contender
from benchmarks.gpu.harness import Kernel, Row, Setup, fault_of
from benchmarks.gpu.timing import copy_bandwidth, time_in_turns
from benchmarks.gpu.workloads import TOY_WORKLOADS, WORKLOADS, Operands, Workload, random_operands

DECODE_TARGET = 0.85  # of the copy bandwidth
PREFILL_TARGET = 500  # TFLOP/s

Builders = dict[str, Callable[[], Contender]]


def compare(setup: Setup) -> Iterator[Row]:
    def field(work: Workload, operands: Operands) -> Builders:
        given = work, operands, setup.toy
        builders: Builders = {
            kernel: partial(contenders.pallas, kernel, None, *given)
            for kernel in machine.kernels(setup)
        }
        builders["jax.nn" if setup.toy else "cudnn"] = partial(contenders.cudnn, *given)
        if machine.has_torch():
            builders["torch"] = partial(contenders.torch_flash, *given)
        return builders

    if not machine.has_torch():
        yield {"name": "torch", "skipped": "because it is not installed"}
    yield from _race(field, TOY_WORKLOADS if setup.toy else WORKLOADS, setup.toy)


def sweep(setup: Setup) -> Iterator[Row]:
    def field(work: Workload, operands: Operands) -> Builders:
        return {
            str(tuning): partial(contenders.pallas, kernel, tuning, work, operands, setup.toy)
            for kernel in machine.kernels(setup)
            for tuning in tunings(kernel, work)[slice(1, 2) if setup.toy else slice(None)]
        }

    yield from _race(field, TOY_WORKLOADS[:1] if setup.toy else WORKLOADS, setup.toy)


def tunings(kernel: Kernel, work: Workload) -> list[Any]:
    """The default, then the candidates that differ from it in a way that this workload feels."""
    if kernel == "triton":
        return pallas_kernels.triton_candidates()
    default, *others = pallas_kernels.mosaic_candidates(work.page.head_dim)
    return [default, *(t for t in others if (t.prefill == default.prefill) == work.is_decode)]


def _race(
    field: Callable[[Workload, Operands], Builders], workloads: list[Workload], toy: bool
) -> Iterator[Row]:
    bandwidth = copy_bandwidth(toy)
    yield {"name": "copy", "gb_per_s": bandwidth / 1e9}
    for work in workloads:
        operands = random_operands(work)
        builders: Builders = {"xla": partial(contenders.xla, work, operands)}
        yield from _heat(work, builders | field(work, operands), bandwidth, toy)


def _heat(work: Workload, builders: Builders, bandwidth: float, toy: bool) -> Iterator[Row]:
    """Only those that agree with our XLA path are timed. The fastest comes first."""
    with ThreadPoolExecutor(1 if toy else os.cpu_count()) as pool:
        built = {name: pool.submit(build) for name, build in builders.items()}
    expected = built["xla"].result().launch.start()[-1]
    launches, verdicts = {}, {}
    for name, future in built.items():
        try:
            launch, to_numpy = future.result()
            verdicts[name] = judge(to_numpy(launch.start()[-1]), expected)
        except Exception as error:
            verdicts[name] = {"fault": fault_of(error)}
        if "fault" in verdicts[name]:
            yield {"name": f"{work.name}, {name}"} | verdicts[name]
        else:
            launches[name] = launch
    for name, timing in sorted(time_in_turns(launches, toy).items(), key=lambda item: item[1]):
        seconds = timing.seconds / work.layers
        row = {"name": f"{work.name}, {name}", "us": seconds * 1e6, "spread": timing.spread}
        yield row | _rates(work, seconds, bandwidth) | verdicts[name]


def _rates(work: Workload, seconds: float, bandwidth: float) -> Row:
    if work.is_decode:
        share = work.kv_bytes / seconds / bandwidth
        return {"share_of_copy": share} | machine.against_target(share, DECODE_TARGET)
    tflops = work.causal_flops / seconds / 1e12
    return {"tflop_per_s": tflops} | machine.against_target(tflops, PREFILL_TARGET)
