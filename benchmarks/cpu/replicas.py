"""Prefix hits on two replicas, against one engine with both pools, and against round robin.

    unshare --map-root-user --net python -m benchmarks.cpu.replicas

The model must be in the cache, since that namespace has no network.
"""

import logging
import os
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import typer

from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.loopback import require_loopback_alone
from jaxserve.cli.process import set_up_replica
from jaxserve.config import EngineConfig
from jaxserve.replicas.cluster import local_ray
from jaxserve.server.options import ServerOptions

PREFIXES, PREFIX_TOKENS, OWN_TOKENS, REQUESTS, USERS = 32, 256, 24, 400, 8
BLOCKS = 384  # For each replica: three quarters of all the prefixes.
ROUND_ROBIN = "ray.serve.experimental.round_robin_router.RoundRobinRouter"


def hit_rate(seed: int) -> float:
    rng = random.Random(seed)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(100, 40_000), k=count)

    prefixes = [tokens(PREFIX_TOKENS) for _ in range(PREFIXES)]
    prompts = [rng.choice(prefixes) + tokens(OWN_TOKENS) for _ in range(REQUESTS)]
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=600, trust_env=False) as client:

        def hits(prompt: list[int]) -> int:
            reply = client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 4})
            return reply.raise_for_status().json()["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]

        with ThreadPoolExecutor(USERS) as users:
            return sum(users.map(hits, prompts)) / sum(map(len, prompts))


def main(model: str = SMALL_MODEL, seeds: int = 3) -> None:
    require_loopback_alone()
    logging.getLogger("httpx").setLevel(logging.WARNING)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with local_ray():
        from ray import serve

        from jaxserve.replicas import application

        print("| Served by | Hit rate | Against one engine |\n|---|---|---|")
        whole: list[float] = []
        for name, count, router in (
            ("One engine with both pools", 1, application._ROUTER),
            ("2 replicas, by prefix", 2, application._ROUTER),
            ("2 replicas, round robin", 2, ROUND_ROBIN),
        ):
            blocks = 2 * BLOCKS // count
            config = EngineConfig(model=model, max_model_len=512, num_gpu_blocks_override=blocks)
            options = ServerOptions(logs_stats=False)
            with mock.patch.object(application, "_ROUTER", router):
                built = application.build_application(config, options, set_up_replica, count)
            serve.run(built, logging_config={"log_level": "WARNING", "enable_access_log": False})
            rates = [hit_rate(seed) for seed in range(seeds)]
            whole = whole or rates
            ratios = sorted(rate / one for rate, one in zip(rates, whole, strict=True))
            spread = f"{ratios[seeds // 2]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"| {name} | {sum(rates) / seeds:.1%} | {spread} |", flush=True)
            serve.delete("default")


if __name__ == "__main__":
    typer.run(main)
