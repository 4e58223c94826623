"""What a large picture costs a stream that is decoding, and what a tower costs text."""

import asyncio
import time
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import typer
from PIL import Image

from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM, AsyncLLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES: dict[str, Any] = {"max_model_len": 2048, "max_num_seqs": 4}
_RNG = np.random.default_rng(0)


async def longest_gap(llm: AsyncLLM, prompt: Any) -> float:
    """In ms, between a bystander's tokens while the prompt is read."""

    async def first_token() -> None:
        async for _ in llm.generate(prompt, SamplingParams(max_tokens=1)):
            pass

    times, reading = list[float](), None
    async for _ in llm.generate("Hello", SamplingParams(max_tokens=2000, ignore_eos=True)):
        times.append(time.perf_counter())
        reading = reading or asyncio.create_task(first_token())
        if reading.done():
            break
    assert reading
    await reading
    return 1e3 * np.diff(times).max()


def compare_gaps(rounds: int) -> None:
    def with_picture() -> float:
        picture = Image.fromarray(_RNG.integers(256, size=(1536, 2048, 3), dtype=np.uint8))
        prompt = {"prompt": "<image>What is this?", "multi_modal_data": {"image": picture}}
        return asyncio.run(longest_gap(llm, prompt))

    def with_text() -> float:
        return asyncio.run(longest_gap(llm, _RNG.integers(100, 40000, 2000).tolist()))

    with closing(AsyncLLM(MODEL, **SIZES)) as llm:
        for side in (with_text, with_picture):  # The first compiles.
            side()
        start = time.perf_counter()
        with_picture()
        print(f"A picture of 2,048 by 1,536 takes {time.perf_counter() - start:.0f} s")
        print_header("Beside that picture, ms", "Beside a prompt of 2,000 tokens")
        compare("A stream's longest gap", with_picture, with_text, rounds)


def compare_text(rounds: int) -> None:
    def rate(llm: LLM) -> float:
        start = time.perf_counter()
        llm.generate("Hello", SamplingParams(max_tokens=64, ignore_eos=True), use_tqdm=False)
        return 64 / (time.perf_counter() - start)

    with LLM(MODEL, **SIZES) as whole, LLM(MODEL, language_model_only=True, **SIZES) as text_only:
        for llm in (whole, text_only):
            rate(llm)
        print_header("With its tower, tokens/s", "Without")
        compare("One user's text", partial(rate, whole), partial(rate, text_only), 3 * rounds)


def main(rounds: int = 3) -> None:
    compare_gaps(rounds)
    compare_text(rounds)


if __name__ == "__main__":
    typer.run(main)
