"""jaxserve over HTTP against transformers' `generate`, both in bfloat16, turn about."""

import subprocess
from pathlib import Path

import typer

from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header

USERS, TOKENS_IN, TOKENS_OUT = 32, 256, 128


def main(torch_python: Path, model: str = servers.SMALL_MODEL, rounds: int = 3) -> None:
    prompts = servers.prompt_maker(model)
    command = [str(torch_python), str(Path(__file__).with_name("transformers_generate.py")), model]
    pipe = subprocess.PIPE
    with (
        servers.jaxserve(model) as server,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer,
    ):

        def ours() -> float:
            replies = server.send(prompts.random(USERS, TOKENS_IN, TOKENS_OUT, 0, 0))
            end = max(reply.chunk_times[-1] for reply in replies)
            return USERS * TOKENS_OUT / (end - replies[0].start)

        def theirs(users: int = USERS, tokens_out: int = TOKENS_OUT) -> float:
            assert peer.stdout
            print(users, TOKENS_IN, tokens_out, file=peer.stdin, flush=True)
            return users * tokens_out / float(peer.stdout.readline())

        theirs(1, 2)
        print_header("jaxserve, output tokens/s", "transformers")
        compare(f"{USERS} users, {TOKENS_IN} in and {TOKENS_OUT} out", ours, theirs, rounds, "6")


if __name__ == "__main__":
    typer.run(main)
