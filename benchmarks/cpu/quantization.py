"""What quantised weights and KV cost in perplexity, and what they do to speed."""

import math
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.bare_step import BareStep
from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine

KV_TYPES = ("int8_per_token_head", "fp8")
TEXTS, TEXT_TOKENS = 8, 1024
USERS, CONTEXT = 8, 4096


def perplexity(model: str, **settings: Any) -> float:
    """On the Python language reference, which every Python ships for `help`."""
    with LLM(model, max_model_len=TEXT_TOKENS, max_num_seqs=1, **settings) as llm:
        token_ids = llm.get_tokenizer().encode("\n".join(topics.values()), verbose=False)
        starts = np.linspace(0, len(token_ids) - TEXT_TOKENS, TEXTS, dtype=int)
        texts = [{"prompt_token_ids": token_ids[at : at + TEXT_TOKENS]} for at in starts]
        outputs = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = [
        top[token].logprob
        for output in outputs
        for top, token in zip(output.prompt_logprobs or (), output.prompt_token_ids, strict=True)
        if top
    ]
    return math.exp(-np.mean(logprobs))


def print_perplexities(model: str) -> None:
    print(f"\n| {model} | Perplexity | Against bfloat16 |\n|---|---|---|")
    print(f"| bfloat16 | {(plain := perplexity(model)):.4f} | |", flush=True)
    changes = [("kv_cache_dtype", kind) for kind in KV_TYPES]
    for name, value in changes + [("quantization", kind) for kind in ("int8", "fp8", "int4")]:
        rounded = perplexity(model, **{name: value})
        print(f"| {name} {value} | {rounded:.4f} | {rounded / plain - 1:+.2%} |", flush=True)


def compare_weight_formats(rounds: int) -> None:
    def rate_with(kind: Any) -> Any:
        config = EngineConfig(model=servers.SMALL_MODEL, quantization=kind, max_num_seqs=1)
        step = BareStep(start_engine(config, favours_latency=True), 1, 256, 16)
        return lambda: 1 / step.seconds()

    print_header("One user, tokens/s", "bfloat16")
    plain = rate_with(None)
    for kind in ("int8", "fp8", "int4"):
        compare(f"Weights in {kind}", rate_with(kind), plain, rounds)


def compare_long_decodes(rounds: int) -> None:
    def rate_with(kind: Any) -> Any:
        sizes: dict = {
            "max_num_seqs": USERS,
            "num_gpu_blocks_override": USERS * (CONTEXT // 16 + 8),
        }
        config = EngineConfig(model=servers.SMALL_MODEL, kv_cache_dtype=kind, **sizes)
        step = BareStep(start_engine(config, favours_latency=True), USERS, CONTEXT, 32)
        return lambda: USERS / step.seconds()

    print_header("Quantised KV, tokens/s", "bfloat16")
    plain = rate_with("auto")
    for kind in KV_TYPES:
        compare(f"{kind}: {USERS} users at {CONTEXT} tokens", rate_with(kind), plain, rounds)


def compare_int8_weights(llama_server: Path | None, gguf: Path | None, rounds: int) -> None:
    model = servers.LARGE_MODEL
    prompts, start = (
        servers.prompt_maker(model),
        partial(servers.jaxserve, model, "--max-model-len=1K"),
    )

    def decode(server: servers.Server) -> float:
        return server.decode_rate(prompts.random(1, 32, 48, 0, 0))

    def prefill(server: servers.Server) -> float:
        return 512 / server.first_token_seconds(*prompts.random(1, 512, 1, 0, 0))

    peers: dict[str, Any] = {"bfloat16": start}
    if llama_server and gguf:
        peers["llama.cpp Q8_0"] = partial(servers.llama_cpp, model, llama_server, gguf, 1, 544)
    print_header("int8, tokens/s", "The other")
    with start("--quantization", "int8") as ours:
        for name, peer in peers.items():
            with peer() as theirs:
                for work, measure in (("Decode", decode), ("Prefill", prefill)):
                    sides = partial(measure, ours), partial(measure, theirs)
                    compare(f"{work}, against {name}", *sides, rounds)


def main(
    llama_server: Path | None = None,
    gguf: Annotated[Path | None, typer.Option(help="The 1.7B model in Q8_0.")] = None,
    rounds: int = 5,
    quality: bool = True,
    speed: bool = True,
) -> None:
    if quality:
        for model in (servers.SMALL_MODEL, servers.LARGE_MODEL):
            print_perplexities(model)
    if speed:
        compare_int8_weights(llama_server, gguf, rounds)
        compare_weight_formats(rounds)
        compare_long_decodes(rounds)


if __name__ == "__main__":
    typer.run(main)
