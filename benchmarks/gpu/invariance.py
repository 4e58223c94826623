"""How far a request's logprobs move with the company that it keeps. Only a gross change fails."""

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu import machine
from benchmarks.gpu.engine import PinnedLLM
from benchmarks.gpu.engine_check import BOUNDS
from benchmarks.gpu.harness import Row, Setup
from jaxserve import RequestOutput
from tests.tiny_model import CONFIG, write_tiny_model

_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}


def measure(setup: Setup) -> Iterator[Row]:
    backend = "xla" if setup.toy else next(iter(machine.kernels(setup)), "xla")
    length, count, budget, chunk = (18, 4, 4, 3) if setup.toy else (700, 32, 1024, 100)
    rng = random.Random(0)
    own, *others = (rng.choices(range(CONFIG["vocab_size"]), k=length - n) for n in range(4))
    with tempfile.TemporaryDirectory() as name:
        folder = write_tiny_model(Path(name), head_dim=128, max_position_embeddings=1024)

        def engine(**settings: Any) -> PinnedLLM:
            sizes = {"max_num_batched_tokens": budget, "max_num_seqs": 4}
            return PinnedLLM(
                folder, backend, setup, num_gpu_blocks_override=256, **sizes | settings
            )

        def run(llm: PinnedLLM, prompts: list[list[int]], is_cold: bool = True) -> np.ndarray:
            if is_cold:
                llm.reset_prefix_cache()
            # With two tokens to choose from, the text repeats and lookups succeed.
            return _logprobs(llm.greedy(prompts, count, logprobs=0, allowed_token_ids=[7, 8])[-1])

        with engine() as llm:
            alone = run(llm, [own])
            ways = {"again": run(llm, [own]), "cached": run(llm, [own], is_cold=False)}
            ways["in a batch"] = run(llm, [*others, own])
        for way, settings in (
            ("chunked", {"long_prefill_token_threshold": chunk}),
            ("speculated", {"speculative_config": _NGRAM}),
        ):
            with engine(**settings) as llm:
                ways[way] = run(llm, [own])
    for way, found in ways.items():
        # The texts may part at a near tie.
        same = int(np.append(found[0] != alone[0], True).argmax())
        gap = float(np.abs(found[1] - alone[1])[:same].max(initial=0))
        row: Row = {"name": way, "same_bits": np.array_equal(found, alone), "same_tokens": same}
        row["largest_gap"] = gap
        yield row if gap <= BOUNDS["bfloat16"] else row | {"fault": "more than rounding"}


def _logprobs(output: RequestOutput) -> np.ndarray:
    """Token ids, and under them their logprobs."""
    (sample,) = output.outputs
    tops = zip(sample.logprobs or (), sample.token_ids, strict=True)
    return np.array([sample.token_ids, [top[token].logprob for top, token in tops]])
