"""The flash attention kernel: persistent blocks, each of one producer and one or two consumers.

Quantised pages add a widener between them.
"""

from typing import Literal

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.block import Arrays, Plan, Shared
from pallas_kernels.mosaic.consumer import Consumer
from pallas_kernels.mosaic.primitives import kernel
from pallas_kernels.mosaic.producer import Producer
from pallas_kernels.mosaic.widener import Widener
from pallas_kernels.work_list import Partials

_PRODUCER_REGISTERS, _WIDENER_REGISTERS = 40, 72


def run_tiles(plan: Plan, arrays: Arrays, out: jax.Ref, partials: Partials, *, name: str) -> None:
    """Write whole tiles to `out`, and the pieces of split ones to `partials`."""
    consumers, quantised = plan.tiling.consumers, plan.problem.quantised
    warpgroups = consumers + 1 + quantised

    def set_registers(count: int, action: Literal["increase", "decrease"]) -> None:
        # Two warpgroups start with all that a thread can have; three with 168, too few to consume.
        if warpgroups > 2:
            plgpu.set_max_registers(count, action=action)

    def body(arrays: Arrays, *, shared: Shared) -> None:
        warpgroup = lax.axis_index("warpgroup")

        def consume() -> None:
            set_registers(_consumer_registers(plan, warpgroups), "increase")
            Consumer(plan, warpgroup, shared, arrays.sinks, out, partials).run(arrays.work)

        def produce() -> None:
            set_registers(_PRODUCER_REGISTERS, "decrease")
            Producer(plan, arrays, shared).run()

        def widen() -> None:
            set_registers(_WIDENER_REGISTERS, "decrease")
            Widener(plan, shared).run(arrays.work)

        def produce_or_widen() -> None:
            lax.cond(warpgroup == consumers, produce, widen)

        lax.cond(warpgroup < consumers, consume, produce_or_widen if quantised else produce)

    most_jobs = len(arrays.work.table) * plan.problem.kv_heads
    kernel(
        body,
        name=name,
        interpret=plan.interpret,
        scratch_types={"shared": Shared.of(plan)},
        grid=(min(plan.blocks, most_jobs),),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
    )(arrays)


def _consumer_registers(plan: Plan, warpgroups: int) -> int:
    """A thread's share of what the others give up. Asking for more would wait for ever."""
    at_launch = warpgroups * (512 // warpgroups // 8 * 8)
    spare = at_launch - _PRODUCER_REGISTERS - plan.problem.quantised * _WIDENER_REGISTERS
    return min(spare // plan.tiling.consumers // 8 * 8, 256)
