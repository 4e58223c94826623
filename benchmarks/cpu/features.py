"""What experts, LoRA and KV offload cost or save, through the Python API."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.adapters import write_random_adapter
from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM, LoRARequest, SamplingParams
from jaxserve.models.files import SMALL_FILES, locate, read_json
from jaxserve.models.registry import read_spec

MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "moe_intermediate_size": 512,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
_random = np.random.default_rng(0)


def fresh_prompts(count: int, length: int) -> list[dict[str, Any]]:
    return [{"prompt_token_ids": ids} for ids in _random.integers(8192, size=(count, length))]


def milliseconds(llm: LLM, prompts: Any, tokens: int = 1, **options: Any) -> float:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False, **options)
    return 1000 * (time.perf_counter() - start)


def compare_experts(folder: Path, rounds: int) -> None:
    (folder / "config.json").write_text(json.dumps(MIXTURE))
    for dtype in ("bfloat16", "float32"):
        settings: dict[str, Any] = {"load_format": "dummy", "dtype": dtype, "max_model_len": 4096}
        settings |= {"max_num_batched_tokens": 2048, "max_num_seqs": 1}
        with (
            LLM(folder, hf_overrides={"num_experts": 64}, **settings) as many,
            LLM(folder, hf_overrides={"num_experts": 8}, **settings) as few,
        ):
            sides = [
                lambda llm=llm: milliseconds(llm, fresh_prompts(1, 2048)) for llm in (many, few)
            ]
            warm_then_compare(f"Prefill of 2,048 in {dtype}: 64 experts, and 8", sides, rounds)


def compare_offload(rounds: int) -> None:
    """The pool holds one prompt, so each evicts the one before."""
    with LLM(
        SMALL_MODEL, max_model_len=2048, num_gpu_blocks_override=128, kv_offloading_size=1
    ) as llm:
        milliseconds(llm, prefix := fresh_prompts(1, 2001))

        def recomputed() -> float:
            return milliseconds(llm, fresh_prompts(1, 2001))

        def restored() -> float:
            recomputed()
            return milliseconds(llm, prefix)

        work = "First token after 2,000: restored, and recomputed"
        warm_then_compare(work, [restored, recomputed], rounds)


def compare_lora(folder: Path, rounds: int) -> None:
    spec = read_spec(read_json(locate(SMALL_MODEL, SMALL_FILES) / "config.json"))
    paths = [write_random_adapter(folder / str(seed), spec, 16, seed) for seed in range(8)]
    adapters = [LoRARequest(path.name, 1, path) for path in paths] * 4

    def rate(llm: LLM, **options: Any) -> float:
        return 32 * 128 * 1000 / milliseconds(llm, fresh_prompts(32, 32), 128, **options)

    with LLM(SMALL_MODEL, enable_lora=True, max_loras=8) as adapted, LLM(SMALL_MODEL) as base:
        sides = [lambda: rate(adapted, lora_request=adapters), lambda: rate(base)]
        warm_then_compare("32 users, 8 adapters of rank 16", sides, rounds)


def warm_then_compare(work: str, sides: list[Any], rounds: int) -> None:
    for side in sides:
        side()
    compare(work, sides[0], sides[1], rounds)


def main(rounds: int = 5) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_header("First, ms", "Second")
        compare_experts(Path(folder), rounds)
        compare_offload(rounds)
        print_header("With LoRA, tokens/s", "Base model")
        compare_lora(Path(folder), rounds)


if __name__ == "__main__":
    typer.run(main)
