"""The flash attention kernel: persistent blocks, each of one producer and one or two consumers."""

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.block import Arrays, Partials, Plan, Ref, Shared
from pallas_kernels.mosaic.consumer import Consumer
from pallas_kernels.mosaic.primitives import kernel
from pallas_kernels.mosaic.producer import Producer

# Three warpgroups start with 168 registers a thread, too few for a consumer. Two start with all.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40


def run_tiles(
    plan: Plan, arrays: Arrays, out: jax.Ref, partial_types: Partials | None = None, *, name: str
) -> Partials:
    """Write whole tiles to `out`. Return the pieces of split ones, if given `partial_types`."""
    consumers = plan.tiling.consumers

    def body(arrays: Arrays, *partials: Ref, shared: Shared) -> None:
        warpgroup = lax.axis_index("warpgroup")

        def consume() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            pieces = Partials(*partials) if partials else None
            Consumer(plan, warpgroup, shared, out, pieces).run(arrays.work)

        def produce() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            Producer(plan, arrays, shared).run()

        lax.cond(warpgroup < consumers, consume, produce)

    most_jobs = len(arrays.work.table) * plan.problem.kv_heads
    return kernel(
        body,
        name=name,
        interpret=plan.interpret,
        out_type=partial_types or (),
        scratch_types={"shared": Shared.of(plan)},
        grid=(min(plan.blocks, most_jobs),),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
    )(arrays)
