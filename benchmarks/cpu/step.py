"""The bare step: its speed, its share of this machine's ceilings, and where its time goes."""

import statistics

import typer

from benchmarks.bare_step import BareStep
from benchmarks.cpu.ceilings import Ceilings
from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.stages import stage_shares
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine

# Users, context, and decode steps.
WORKLOADS = {
    "Decode, 1 user": (1, 256, 32),
    "Decode, 8 users": (8, 256, 16),
    "Decode, 32 users": (32, 256, 8),
    "Prefill, 512": (1, 512, 0),
    "Prefill, 2,048": (1, 2048, 0),
}


def main(model: str = SMALL_MODEL, rounds: int = 5) -> None:
    started, ceilings = start_engine(EngineConfig(model=model), favours_latency=True), Ceilings()
    columns = [measure(BareStep(started, *shape), ceilings, rounds) for shape in WORKLOADS.values()]
    print("| |", " | ".join(WORKLOADS), "|\n" + "|---" * (len(columns) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} |", " | ".join(column[row] for column in columns), "|")


def measure(step: BareStep, ceilings: Ceilings, rounds: int) -> dict[str, str]:
    """The ceilings are measured turn about with the step, since they drift on a shared machine."""
    turns = []
    for _ in range(rounds):
        seconds = step.seconds()
        bandwidth, flops = ceilings.bytes_per_second(), ceilings.flops_per_second()
        shares = step.least_bytes / seconds / bandwidth, step.least_flops / seconds / flops
        turns.append((seconds, bandwidth, flops, *shares))
    seconds, bandwidth, flops, of_memory, of_compute = map(
        statistics.median, zip(*turns, strict=True)
    )
    return {
        "ms": f"{seconds * 1e3:.1f}",
        "Tokens a second": f"{step.tokens / seconds:.0f}",
        "Of the memory ceiling": f"{of_memory:.0%} of {bandwidth / 1e9:.0f} GB/s",
        "Of the compute ceiling": f"{of_compute:.0%} of {flops / 1e9:.0f} GFLOP/s",
        **{f"`{stage}`": f"{share:.1%}" for stage, share in stage_shares(step).items()},
    }


if __name__ == "__main__":
    typer.run(main)
