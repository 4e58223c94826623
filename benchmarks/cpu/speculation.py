"""Speculation on against off, turn about, in two engines of one process."""

import inspect
import itertools
import json
import random
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from safetensors.numpy import save_file

from benchmarks.cpu.chat_prompts import EVALUATION, training_prompts
from benchmarks.cpu.servers import LARGE_MODEL, SMALL_MODEL
from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM, SamplingParams
from jaxserve.models.files import SMALL_FILES, locate, read_json
from jaxserve.models.registry import read_spec

DRAFT_MODEL = {"method": "draft_model", "model": SMALL_MODEL, "num_speculative_tokens": 6}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 8,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}

Work = Callable[[int], list[str]]
"""The prompts of a round."""


def chat(number: int) -> list[str]:
    return [EVALUATION[number % len(EVALUATION)]]


def edit(number: int) -> list[str]:
    source = inspect.getsource((textwrap.indent, textwrap.shorten, textwrap.fill)[number % 3])
    return [
        f"Rename `text` to `content` in this code, and print all of it.\n\n```python\n{source}```"
    ]


def crowd(number: int) -> list[str]:
    return random.Random(number).sample(training_prompts(), 32)


def main(
    rounds: int = 3,
    eagle3: Annotated[str | None, typer.Option(help="A head for the 135M model.")] = None,
    large: Annotated[bool, typer.Option(help="The rows of the 1.7B model.")] = True,
) -> None:
    print_header("On, tokens/s", "Off")
    if large:
        with engine(LARGE_MODEL, None) as off:
            with engine(LARGE_MODEL, DRAFT_MODEL) as on:
                row("1.7B, 135M drafting: chat, 1 user", on, off, chat, 96, rounds)
                row("1.7B, 135M drafting: chat, 32 users", on, off, crowd, 48, rounds)
            with engine(LARGE_MODEL, NGRAM) as on:
                row("1.7B, ngram: editing code, 1 user", on, off, edit, 128, rounds)
    with engine(SMALL_MODEL, None) as off, tempfile.TemporaryDirectory() as folder:
        drafters = {
            "ngram": NGRAM,
            "a random drafter": DRAFT_MODEL | {"model": random_drafter(Path(folder))},
        }
        if eagle3:
            drafters["eagle3"] = {"method": "eagle3", "model": eagle3, "num_speculative_tokens": 4}
        for name, drafter in drafters.items():
            with engine(SMALL_MODEL, drafter) as on:
                row(f"135M, {name}: chat, 1 user", on, off, chat, 192, 2 * rounds + 1)
                row(f"135M, {name}: chat, 32 users", on, off, crowd, 64, 2 * rounds + 1)


def engine(model: str, speculation: dict[str, Any] | None) -> LLM:
    sizes: dict[str, Any] = {
        "max_model_len": 1024,
        "num_gpu_blocks_override": 320,
        "max_num_seqs": 32,
    }
    llm = LLM(model, speculative_config=speculation, **sizes)
    llm._core.engine.runner.warm_up()
    return llm


def row(name: str, on: LLM, off: LLM, work: Work, tokens: int, rounds: int) -> None:
    """Whole requests are timed, prefill included. Both sides must write the same tokens."""
    params = SamplingParams(temperature=0, max_tokens=tokens)
    written: dict[int, list[list[int]]] = {}

    def side(llm: LLM) -> Callable[[], float]:
        numbers = itertools.count()

        def rate() -> float:
            number = next(numbers)
            chats = [[{"role": "user", "content": prompt}] for prompt in work(number)]
            llm.reset_prefix_cache()
            start = time.perf_counter()
            ids = [
                output.outputs[0].token_ids for output in llm.chat(chats, params, use_tqdm=False)
            ]
            seconds = time.perf_counter() - start
            if written.setdefault(number, ids) != ids:
                raise RuntimeError("speculation changed the output")
            return sum(map(len, ids)) / seconds

        return rate

    compare(name, side(on), side(off), rounds)


def random_drafter(folder: Path) -> str:
    """Four layers of the small model's shape, whose drafts are all wrong."""
    config = read_json(locate(SMALL_MODEL, SMALL_FILES) / "config.json") | {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config))
    spec, rng = read_spec(config), np.random.default_rng(0)
    tensors = {
        spec.tensor_name(parameter.tensor): rng.standard_normal(parameter.shape, np.float32) / 10
        for parameter in spec.parameters.values()
    }
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


if __name__ == "__main__":
    typer.run(main)
