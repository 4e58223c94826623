"""Embeddings against sentence-transformers', on texts of mixed lengths, turn about."""

import json
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import typer

from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = "the sea rises and falls twice a day because of gravity which pulls on every coast"


def mixed_texts(count: int) -> list[str]:
    """From a few words to a passage, with a median of 40."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(40), 1, count).clip(3, 250).astype(int)
    return [" ".join(random.choice(_WORDS.split(), length)) for length in lengths]


def main(torch_python: Path, model: str = MODEL, count: int = 256, rounds: int = 3) -> None:
    """That Python needs sentence-transformers, which runs in float32 as it does by default."""
    script = Path(__file__).with_name("sentence_transformers_encode.py")
    texts, pipe = mixed_texts(count), subprocess.PIPE
    with (
        subprocess.Popen([torch_python, script, model], stdin=pipe, stdout=pipe, text=True) as peer,
        LLM(model) as llm,
    ):

        def ours(calls: list[list[str]]) -> float:
            start = time.perf_counter()
            for call in calls:
                llm.embed(call, use_tqdm=False, truncate_prompt_tokens=-1)
            return sum(map(len, calls)) / (time.perf_counter() - start)

        def theirs(calls: list[list[str]]) -> float:
            assert peer.stdout
            print(json.dumps(calls), file=peer.stdin, flush=True)
            return sum(map(len, calls)) / float(peer.stdout.readline())

        llm.warm_up()
        ours([texts[:32]])
        theirs([texts[:32]])
        print_header("jaxserve, texts/s", "sentence-transformers")
        # It sorts a call's texts by length, so the larger the call, the less it pads.
        for size in (count, 32, 1):
            calls = [texts[start : start + size] for start in range(0, count, size)]
            compare(f"{size} to a call", partial(ours, calls), partial(theirs, calls), rounds)


if __name__ == "__main__":
    typer.run(main)
