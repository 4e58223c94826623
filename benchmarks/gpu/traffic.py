"""The bytes that a function moves on an H100, without one.

XLA's cost analysis counts a loop's body once, and nothing of what a Pallas kernel reads.
"""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.lib import _jax
from jax.experimental.pallas import triton as pltriton
from jax.extend import core

from benchmarks.gpu.deviceless import H100, compile_for


def xla_bytes(function: Callable[..., Any], *arguments: Any) -> float:
    """XLA counts the costliest side of a branch, and all of an array that is gathered from."""
    # With no card the program has no analysis of its own, so the CPU's client makes one of it.
    executable: Any = compile_for(H100, function, arguments).runtime_executable()
    (module,) = executable.hlo_modules()
    total = _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["bytes accessed"]
    for body, trips in _loops(jax.make_jaxpr(function)(*arguments).jaxpr):
        total += (trips - 1) * xla_bytes(core.jaxpr_as_fun(body), *body.in_avals)
    return total


def kernel_reads(function: Callable[..., Any], *arguments: Any) -> int:
    """Runs a function whose Triton kernels are interpreted, and adds up their masked loads.

    Their other loads are of a few numbers a row.
    """
    sizes: list[int] = []
    load = pltriton.load

    def counting_load(reference: Any, *, mask: jax.Array, **options: Any) -> jax.Array:
        size = mask.sum() * reference.dtype.itemsize
        jax.debug.callback(lambda size: sizes.append(int(size)), size)
        return load(reference, mask=mask, **options)

    jax.clear_caches()  # Or a kernel that was traced before would not count.
    try:
        with mock.patch.object(pltriton, "load", counting_load):
            jax.block_until_ready(jax.jit(function)(*arguments))
            jax.effects_barrier()
    finally:
        jax.clear_caches()
    return sum(sizes)


def _loops(jaxpr: core.Jaxpr) -> Iterator[tuple[core.ClosedJaxpr, int]]:
    """The body and the trips of each outermost loop that XLA runs."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "while":
            raise ValueError("the trips of a while loop are not known")
        if equation.primitive.name == "scan":
            yield equation.params["jaxpr"], equation.params["length"]
        elif equation.primitive.name != "pallas_call":
            for inner in core.jaxprs_in_params(equation.params):
                yield from _loops(inner)
