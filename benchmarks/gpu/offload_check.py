"""A prefix that comes back from host memory: the same output, and the time to its first token."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.gpu import machine, model
from benchmarks.gpu.harness import Row, Setup
from jaxserve import RequestOutput

RESTORE_TARGET = 0.1  # of the time to recompute


def check(setup: Setup) -> Iterator[Row]:
    prefix, load = (32, model.TOY_LOAD) if setup.toy else (2000, model.FULL_LOAD)
    # The pool then holds one prompt, so each evicts the one before.
    load = load._replace(users=1, tokens_in=prefix + 1, tokens_out=1)
    shape = 1 + load.repeats, load.tokens_in
    kept, *others = (
        np.random.default_rng(0).integers(load.config["vocab_size"], size=shape).tolist()
    )
    backend, gib = machine.feature_backend(setup), 0.001 if setup.toy else 2

    with model.dummy_engine(load, backend, setup, kv_offloading_size=gib) as llm:

        def first_token(prompt: list[int]) -> tuple[RequestOutput, float]:
            start = time.perf_counter()
            (output,) = llm.greedy([prompt], 1, logprobs=5)
            return output, time.perf_counter() - start

        first_token(kept)
        # A hit on the device does the same arithmetic as a restored one. A whole prefill doesn't.
        expected, _ = first_token(kept)
        recomputing, restoring = [], []
        for other in others:
            recomputing.append(first_token(other)[1])
            output, seconds = first_token(kept)
            restoring.append(seconds)
            if output.num_cached_tokens != prefix:
                raise RuntimeError(f"{output.num_cached_tokens} of {prefix} tokens were restored")
            if output.outputs != expected.outputs:
                raise RuntimeError("a restored prefix changed the output")

    restored, recomputed = (statistics.median(times) * 1e3 for times in (restoring, recomputing))
    share = restored / recomputed
    row = {"name": f"{prefix} tokens", "ms": restored, "recomputed_ms": recomputed, "share": share}
    yield row | machine.against_target(share, RESTORE_TARGET, lower_is_better=True)
