"""The bytes and the perplexity of `int4`, beside those of a GGUF file in llama.cpp."""

import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import typer

from benchmarks.cpu.ceilings import CORES
from benchmarks.cpu.servers import LARGE_MODEL
from jaxserve import LLM, SamplingParams
from jaxserve.models.files import ModelFiles
from jaxserve.models.registry import read_spec
from jaxserve.runner.footprint import weight_bytes

CHUNK = 512  # llama-perplexity cuts its text into these, and scores the second half of each.


def main(llama_perplexity: Path, gguf: Path, model: str = LARGE_MODEL, chunks: int = 16) -> None:
    text = passages(chunks)
    print("| Weights | MB | Perplexity |\n|---|---|---|")
    for kind in (None, "int4"):
        with LLM(model, quantization=kind, max_model_len=CHUNK, max_num_seqs=1) as llm:
            perplexity = ours(llm, text, chunks)
        print(f"| {kind or 'bfloat16'} | {megabytes(model, kind):.0f} | {perplexity:.4f} |")
    perplexity = theirs(llama_perplexity, gguf, text, chunks)
    print(f"| {gguf.name} | {gguf.stat().st_size / 1e6:.0f} | {perplexity:.4f} |")


def passages(count: int) -> str:
    """From all over the Python language reference. Each has about a chunk's tokens, or more."""
    whole, length = "\n".join(topics.values()), 5 * CHUNK
    starts = np.linspace(0, len(whole) - length, count, dtype=int)
    return "\n".join(whole[start : start + length] for start in starts)


def ours(llm: LLM, text: str, chunks: int) -> float:
    token_ids = llm.get_tokenizer().encode(text, verbose=False)[: chunks * CHUNK]
    prompts = [{"prompt_token_ids": own} for own in np.reshape(token_ids, (chunks, CHUNK)).tolist()]
    logprobs = [
        top[token].logprob
        for output in llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        for at, (top, token) in enumerate(
            zip(output.prompt_logprobs or (), output.prompt_token_ids, strict=True)
        )
        if top and at > CHUNK // 2
    ]
    return math.exp(-np.mean(logprobs))


def theirs(binary: Path, gguf: Path, text: str, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        sizes = ["--ctx-size", str(CHUNK), "--chunks", str(chunks), "--threads", str(CORES)]
        command: list = [binary, "--model", gguf, "--file", file.name, "--no-escape", *sizes]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


def megabytes(model: str, quantization: str | None) -> float:
    spec = read_spec(ModelFiles.open(model).config_json()).quantised_as(quantization)
    return weight_bytes(spec, jnp.dtype(jnp.bfloat16)) / 1e6


if __name__ == "__main__":
    typer.run(main)
