"""A Qwen3.5 of 0.8B against a Llama of that size, turn about, on random weights."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.bare_step import BareStep
from jaxserve import SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import Started, start_engine

_SIZES = {"vocab_size": 248320, "hidden_size": 1024, "num_hidden_layers": 24}
_SIZES |= {"tie_word_embeddings": True, "max_position_embeddings": 4096}
HYBRID = _SIZES | {"model_type": "qwen3_5_text", "intermediate_size": 3584}
HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
LLAMA = _SIZES | {"model_type": "llama", "intermediate_size": 5760}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 8}


def main(rounds: int = 3) -> None:
    hybrid, llama = start(HYBRID), start(LLAMA)
    print("| | Ratio |\n|---|---|")
    ours, theirs = (BareStep(started, 1, 256, 16) for started in (hybrid, llama))
    more_bytes = ours.least_bytes / theirs.least_bytes
    shares = [more_bytes * theirs.seconds() / ours.seconds() for _ in range(3 * rounds)]
    report("One user's share of the memory ceiling, over the Llama's", shares)

    prefills, turns = [], []
    for seed in range(rounds):
        ids = np.random.default_rng(seed).integers(10**5, size=2048).tolist()
        cold = seconds_to_first_token(hybrid, ids)
        prefills.append(cold / seconds_to_first_token(llama, ids))
        # The turn is as long as that prompt was, and parts from it 4 tokens before 2,000.
        seconds_to_first_token(hybrid, ids[:2000], resets=True)
        turns.append(seconds_to_first_token(hybrid, ids[:1996] + ids[:52]) / cold)
    report("Time of a prefill of 2,048, over the Llama's", prefills)
    report("Time to a second turn's first token, over recomputing it", turns)


def start(config: dict[str, Any]) -> Started:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = EngineConfig(model=folder, load_format="dummy", max_num_seqs=2)
        started = start_engine(settings, favours_latency=True)
    started.engine.runner.executor.compile_all()
    return started


def seconds_to_first_token(started: Started, ids: list[int], resets: bool = False) -> float:
    engine, params = started.engine, SamplingParams(temperature=0, max_tokens=1)
    if resets:
        engine.scheduler.reset_prefix_cache()
    begin = time.perf_counter()
    engine.add(started.inputs.request({"prompt_token_ids": ids}, params, ""))
    while engine.has_work:
        engine.step()
    return time.perf_counter() - begin


def report(name: str, ratios: list[float]) -> None:
    print(f"| {name} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")


if __name__ == "__main__":
    typer.run(main)
