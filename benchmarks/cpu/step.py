"""The bare step's speed, and its share of this machine's memory and compute ceilings."""

import statistics

import typer
from rich.console import Console
from rich.table import Table

from benchmarks.cpu.bare_step import BareStep
from benchmarks.cpu.ceilings import Ceilings
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine

# Users, context, and decode steps.
WORKLOADS = {
    "Decode, 1 user": (1, 256, 32),
    "Decode, 8 users": (8, 256, 16),
    "Decode, 32 users": (32, 256, 8),
    "Prefill, 512 tokens": (1, 512, 0),
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: int = 5) -> None:
    started = start_engine(EngineConfig(model=model), favours_latency=True)
    ceilings = Ceilings()
    table = Table("Work", "ms", "Tokens/s", "Of memory ceiling", "Of compute ceiling")
    for name, shape in WORKLOADS.items():
        step = BareStep(started, *shape)
        # The ceilings are measured turn about with the step, since a shared machine's drift.
        turns = [
            (
                seconds := step.seconds(),
                seconds * ceilings.bytes_per_second(),
                seconds * ceilings.flops_per_second(),
            )
            for _ in range(rounds)
        ]
        seconds, bytes_possible, flops_possible = map(statistics.median, zip(*turns, strict=True))
        table.add_row(
            name,
            f"{seconds * 1e3:.1f}",
            f"{step.tokens / seconds:.0f}",
            f"{step.least_bytes / bytes_possible:.0%} of {bytes_possible / seconds / 1e9:.0f} GB/s",
            f"{step.least_flops / flops_possible:.0%} of {flops_possible / seconds / 1e9:.0f} GF/s",
        )
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
