"""jaxserve against transformers' `generate`, turn about."""

import subprocess
import time
from pathlib import Path

import numpy as np
import typer

from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM, SamplingParams

USERS, TOKENS_IN, TOKENS_OUT = 32, 256, 128
PROMPTS, SAMPLES, SAMPLE_TOKENS = 16, 8, 64


def main(
    torch_python: Path,
    model: str = servers.SMALL_MODEL,
    rounds: int = 3,
    their_dtype: str = "bfloat16",
) -> None:
    """On a CPU with no bfloat16 instructions, torch is many times faster in float32."""
    prompts = servers.prompt_maker(model)
    script = Path(__file__).with_name("transformers_generate.py")
    command = [str(torch_python), str(script), model, their_dtype]
    pipe = subprocess.PIPE
    with (
        servers.jaxserve(model) as server,
        LLM(model) as llm,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer,
    ):

        def ours() -> float:
            replies = server.send(prompts.random(USERS, TOKENS_IN, TOKENS_OUT, 0, 0))
            end = max(reply.chunk_times[-1] for reply in replies)
            return USERS * TOKENS_OUT / (end - replies[0].start)

        def our_rollouts() -> float:
            ids = np.random.default_rng().integers(49152, size=(PROMPTS, TOKENS_IN))
            params = SamplingParams(n=SAMPLES, max_tokens=SAMPLE_TOKENS, ignore_eos=True)
            start = time.perf_counter()
            llm.generate(ids.tolist(), params, use_tqdm=False)
            return PROMPTS * SAMPLES * SAMPLE_TOKENS / (time.perf_counter() - start)

        def theirs(users: int = USERS, tokens_out: int = TOKENS_OUT, samples: int = 1) -> float:
            assert peer.stdout
            print(users, TOKENS_IN, tokens_out, samples, file=peer.stdin, flush=True)
            return users * samples * tokens_out / float(peer.stdout.readline())

        theirs(1, 2)
        print_header("jaxserve, output tokens/s", "transformers")
        compare(f"{USERS} users, {TOKENS_IN} in and {TOKENS_OUT} out", ours, theirs, rounds)
        llm.warm_up()
        work = f"{SAMPLES} samples of {SAMPLE_TOKENS} for each of {PROMPTS} prompts of {TOKENS_IN}"
        compare(work, our_rollouts, lambda: theirs(PROMPTS, SAMPLE_TOKENS, SAMPLES), rounds)


if __name__ == "__main__":
    typer.run(main)
