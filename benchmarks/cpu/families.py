"""One user's decode on several models, turn about, as shares of the memory ceiling."""

import statistics

import typer

from benchmarks.bare_step import BareStep
from benchmarks.cpu.ceilings import Ceilings
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine

MODELS = [
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "allenai/OLMo-2-0425-1B-Instruct",
]


def main(rounds: int = 9) -> None:
    ceilings, steps = Ceilings(), {}
    for model in MODELS:
        config = EngineConfig(model=model, max_model_len=512, max_num_seqs=1)
        steps[model] = BareStep(start_engine(config, favours_latency=True), 1, 256, 8)
    shares: dict[str, list[float]] = {model: [] for model in MODELS}
    for _ in range(rounds):
        ceiling = ceilings.bytes_per_second()
        for model, step in steps.items():
            shares[model].append(step.least_bytes / step.seconds() / ceiling)
    print("| Model | Of the memory ceiling | Over the first's |\n|---|---|---|")
    for model, own in shares.items():
        ratios = [ours / theirs for ours, theirs in zip(own, shares[MODELS[0]], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {model} | {statistics.median(own):.0%} | {spread} |")


if __name__ == "__main__":
    typer.run(main)
