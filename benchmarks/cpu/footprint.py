"""How long the server takes to be ready, and its memory over many requests."""

import os
import tempfile

import typer

from benchmarks.cpu import servers
from jaxserve.models.files import SMALL_FILES, locate, read_json
from jaxserve.models.registry import read_spec

POOL_BYTES = 2**28
MIB = 2**20


def main(model: str = servers.SMALL_MODEL, requests: int = 10_000) -> None:
    weights = 2 * read_spec(read_json(locate(model, SMALL_FILES) / "config.json")).num_parameters
    prompts = servers.prompt_maker(model)
    with tempfile.TemporaryDirectory() as os.environ["JAXSERVE_CACHE_DIR"]:
        for cache in ("cold", "warm"):
            with servers.jaxserve(model) as server:
                print(f"Ready in {server.seconds_to_ready:.1f} s, with a {cache} cache")
        # The pool is small enough to be filled early on, so that later growth is a leak.
        with servers.jaxserve(model, "--kv-cache-memory-bytes", str(POOL_BYTES)) as server:
            print(f"Weights take {weights / MIB:.0f} MiB, and the KV pool {POOL_BYTES / MIB:.0f}")
            for fifth in range(1, 6):
                server.send(prompts.random(requests // 5, 17, 2, 0, 0), users=128, logprobs=1)
                beyond = server.resident_bytes - weights - POOL_BYTES
                print(f"After {fifth * requests // 5} requests: {beyond / MIB:.0f} MiB more")


if __name__ == "__main__":
    typer.run(main)
