"""`jaxserve tune` on three kinds of traffic, and `--target-itl-ms` against fixed budgets."""

import inspect
import itertools
import json
import random
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.cpu import servers

Record = dict[str, Any]

TARGET_MS, BUDGETS, USERS = 100, (64, 80, 96, 128), 8


def shared_prompt(rng: random.Random, index: int) -> Record:
    lengths = {"input_length": 1536 + rng.randint(40, 120), "output_length": rng.randint(16, 32)}
    return lengths | {"hash_ids": [0, 1, 2, 3 + index]}


def documents_amid_chat(rng: random.Random, index: int) -> Record:
    if index % 6 == 3:
        return {"input_length": rng.randint(2000, 3000), "output_length": 16}
    return {"input_length": rng.randint(30, 100), "output_length": rng.randint(80, 160)}


def editing(rng: random.Random, index: int) -> Record:
    functions = inspect.getmembers(textwrap.TextWrapper, inspect.isfunction)
    lines = inspect.getsource(rng.choice(functions)[1]).splitlines(keepends=True)
    code = textwrap.dedent("".join(lines[:16]))
    request = f"Edit {index}. Rename `self` to `this`, and print all of it.\n\n```python\n{code}```"
    return {"messages": [{"role": "user", "content": request}], "output_length": 128}


# Each one's requests a second, and its targets.
TRAFFIC: dict[Callable[[random.Random, int], Record], tuple[float, str]] = {
    shared_prompt: (1, "ttft:p95:1000 tpot:p99:60"),
    documents_amid_chat: (1.8, "ttft:p95:3000 itl:p99:120"),
    editing: (0.6, "ttft:p95:1000 tpot:p99:25"),
}


def write_trace(path: Path, make: Callable[[random.Random, int], Record], rate: float) -> None:
    rng = random.Random(0)
    times = itertools.accumulate(
        round(1000 * rng.gammavariate(4, 1 / 4 / rate)) for _ in range(120)
    )
    records = ({"timestamp": at} | make(rng, index) for index, at in enumerate(times))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def tune_each(folder: Path, minutes: float, only: list[str]) -> None:
    print("| Traffic | Targets | Minutes | Settings | Verdict |\n|---|---|---|---|---|", flush=True)
    for make, (rate, slos) in TRAFFIC.items():
        if only and make.__name__ not in only:
            continue
        output, start = folder / make.__name__, time.perf_counter()
        write_trace(trace := output.with_suffix(".jsonl"), make, rate)
        command = [
            sys.executable,
            "-m",
            "jaxserve",
            "tune",
            servers.SMALL_MODEL,
            "--trace",
            str(trace),
        ]
        command += ["--slo", *slos.split(), "--minutes", str(minutes), "--output", str(output)]
        verdict = subprocess.check_output(command, text=True).partition("\n")[0]
        taken = (time.perf_counter() - start) / 60
        settings = " ".join((output / "serve.yaml").read_text().partition("\n")[2].split())
        print(f"| {make.__name__} | {slos} | {taken:.1f} | {settings} | {verdict} |", flush=True)


def compare_pacing(rounds: int) -> None:
    """Every fourth request is a document of 2,000 tokens, and the rest are chats."""
    prompts = servers.prompt_maker(servers.SMALL_MODEL)

    def measure(server: servers.Server) -> Iterator[float]:
        shapes = [(2000, 16) if index % 4 == 3 else (48, 64) for index in range(24)]
        replies = server.send([prompts.random(1, *shape, 0, 0)[0] for shape in shapes], users=USERS)
        gaps = np.concatenate([np.diff(reply.chunk_times) for reply in replies])
        yield 1000 * float(np.percentile(gaps, 95))
        yield sum(map(sum, shapes)) / (max(r.chunk_times[-1] for r in replies) - replies[0].start)

    flags = [f"--target-itl-ms={TARGET_MS}", *(f"--max-num-batched-tokens={n}" for n in BUDGETS)]
    sizes = f"--max-num-seqs={USERS}", "--max-model-len=2K"
    with ExitStack() as running:
        each = [
            running.enter_context(servers.jaxserve(servers.SMALL_MODEL, f, *sizes)) for f in flags
        ]
        figures = np.array([[list(measure(server)) for server in each] for _ in range(rounds)])
    print("\n| Server | p95 gap, ms | Tokens/s | Paced over this |\n|---|---|---|---|")
    for flag, (gaps, rates) in zip(flags, figures.transpose(1, 2, 0), strict=True):
        ratio = statistics.median(figures[:, 0, 1] / rates)
        print(f"| `{flag}` | {np.median(gaps):.0f} | {np.median(rates):.0f} | {ratio:.2f} |")


def main(
    folder: Annotated[Path, typer.Argument(help="For the traces and the reports.")],
    minutes: float = 10,
    rounds: Annotated[int, typer.Option(help="Of the pacing. 0 leaves it out.")] = 3,
    only: Annotated[list[str] | None, typer.Option(help="A kind of traffic, or none.")] = None,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tune_each(folder, minutes, only or [])
    if rounds:
        compare_pacing(rounds)


if __name__ == "__main__":
    typer.run(main)
