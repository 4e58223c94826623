"""The whole engine, on each backend, against transformers in float32 on random weights."""

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.gpu import machine
from benchmarks.gpu.engine import PinnedLLM
from benchmarks.gpu.harness import Row, Setup, fault_of
from jaxserve import RequestOutput
from tests.reference import TINY_CASES, Case
from tests.tiny_model import CONFIG, write_tiny_model

# The furthest that any logprob may be. On a card, float32's also shows that TF32 is off.
BOUNDS = {"float32": 1e-3, "bfloat16": 0.3}


def check(setup: Setup) -> Iterator[Row]:
    backends: list[tuple[str, str]] = [(kernel, "bfloat16") for kernel in machine.kernels(setup)]
    backends += [("xla", dtype) for dtype in (["float32"] if setup.toy else BOUNDS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, reference = ("live", _live) if machine.has_torch() else ("recorded", _recorded)
        cases = reference(folder, setup.toy)
        for backend, dtype in backends:
            row: Row = {"name": f"{backend} in {dtype}", "reference": source}
            try:
                row |= _run(folder, cases, backend, dtype, setup)
            except Exception as error:
                row["fault"] = fault_of(error)
            yield row


def _recorded(folder: Path, toy: bool) -> list[Case]:
    write_tiny_model(folder)
    return [TINY_CASES["length_1"]] if toy else list(TINY_CASES.values())


def _live(folder: Path, toy: bool) -> list[Case]:
    """Llama-3.1-8B's head size and group, and prompts long enough for decodes to split."""
    from scripts.record_reference import load, record

    write_tiny_model(folder, head_dim=128, num_attention_heads=8, max_position_embeddings=1024)
    model, rng = load(folder), random.Random(0)
    lengths = [2] if toy else [1, 37, 300, 700]
    prompts = [rng.choices(range(CONFIG["vocab_size"]), k=length) for length in lengths]
    return [Case(**record(model, prompt, 8)) for prompt in prompts]


def _run(folder: Path, cases: list[Case], backend: str, dtype: str, setup: Setup) -> Row:
    """The budget is below the prompts' lengths, so decodes ride with chunks of prefill."""
    budget, count = (1, 2) if setup.toy else (64, len(cases[0].token_ids))
    sizes = {"max_num_batched_tokens": budget, "max_num_seqs": 4, "num_gpu_blocks_override": 128}
    with PinnedLLM(folder, backend, setup, dtype=dtype, **sizes) as llm:
        prompts = [case.prompt_token_ids for case in cases]
        outputs = llm.greedy(prompts, count, logprobs=20, prompt_logprobs=0)
    pairs = list(zip(outputs, cases, strict=True))
    errors = np.abs([error for pair in pairs for error in _logprob_errors(*pair)])
    same_tokens = all(out.outputs[0].token_ids == case.token_ids[:count] for out, case in pairs)
    if not errors.max() <= BOUNDS[dtype]:
        return {"fault": f"a logprob is off by {errors.max():.3g}, and {BOUNDS[dtype]} is allowed"}
    if dtype == "float32" and not same_tokens:
        return {"fault": "the greedy tokens differ"}
    return {"logprobs": len(errors), "error": float(errors.max()), "same_tokens": same_tokens}


def _logprob_errors(output: RequestOutput, case: Case) -> Iterator[float]:
    (sample,) = output.outputs
    assert output.prompt_logprobs and sample.logprobs
    prompt = output.prompt_logprobs[1:], case.prompt_token_ids[1:], case.prompt_logprobs
    for scored, token, logprob in zip(*prompt, strict=True):
        assert scored
        yield scored[token].logprob - logprob
    for index, top in enumerate(sample.logprobs):
        for token, logprob in zip(case.top_token_ids[index], case.top_logprobs[index], strict=True):
            yield top[token].logprob - logprob if token in top else np.inf
        if max(top, key=lambda token: top[token].logprob) != sample.token_ids[index]:
            yield np.inf
        if sample.token_ids[index] != case.token_ids[index]:
            return  # Rounding broke a near tie the other way, and the texts part here.
