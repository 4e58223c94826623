"""Families, quantisation and LoRA in the whole engine, against transformers' recorded logprobs."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu import machine
from benchmarks.gpu.engine import PinnedLLM
from benchmarks.gpu.harness import Row, Setup, fault_of
from jaxserve import LoRARequest
from tests.reference import ADAPTER_CASES, FAMILY_CASES
from tests.tiny_adapters import write_adapter
from tests.tiny_families import FAMILIES
from tests.tiny_model import write_tiny_model


class Feature(NamedTuple):
    source: str
    """A tiny family, or a tiny adapter if the settings enable LoRA."""
    settings: dict[str, Any]
    bound: float
    """On the median error, since rounding may send a token to another expert."""


FEATURES = {
    "gemma3_text": Feature("gemma3", {}, 0.08),
    "qwen3_moe": Feature("qwen3_moe", {}, 0.08),
    "fp8 KV": Feature("qwen2", {"kv_cache_dtype": "fp8"}, 0.25),
    "int8 KV": Feature("qwen2", {"kv_cache_dtype": "int8_per_token_head"}, 0.1),
    "int8 weights": Feature("qwen3_moe", {"quantization": "int8"}, 0.15),
    "LoRA": Feature("every", {"enable_lora": True}, 0.08),
}


def check(setup: Setup) -> Iterator[Row]:
    for name in ["LoRA"] if setup.toy else FEATURES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict = run_feature(FEATURES[name], Path(folder), setup)
            except Exception as error:
                verdict = {"fault": fault_of(error)}
        yield {"name": name} | verdict


def run_feature(feature: Feature, folder: Path, setup: Setup) -> Row:
    source, settings, bound = feature
    if settings.get("enable_lora"):
        model, case = write_tiny_model(folder), ADAPTER_CASES[f"{source}/length_37"]
        adapter = LoRARequest(source, 1, write_adapter(folder / source, source))
    else:
        model = write_tiny_model(folder, **FAMILIES[source])
        case, adapter = FAMILY_CASES[f"{source}/length_90"], None
    budget = 1 if setup.toy else 64
    sizes = {"max_num_batched_tokens": budget, "max_num_seqs": 1, "num_gpu_blocks_override": 128}
    backend = machine.feature_backend(setup)
    with PinnedLLM(model, backend, setup, dtype="bfloat16", **sizes, **settings) as llm:
        (output,) = llm.greedy([case.prompt_token_ids], 1, adapter, prompt_logprobs=0)
    scored = zip(output.prompt_logprobs or (), case.prompt_token_ids, strict=True)
    logprobs = [top[token].logprob for top, token in scored if top]
    error = float(np.median(np.abs(np.subtract(logprobs, case.prompt_logprobs))))
    if not error <= bound:
        return {"fault": f"the median logprob is off by {error:.3g}, and {bound} is allowed"}
    return {"backend": backend, "median_error": error}
