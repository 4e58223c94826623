"""What quantisation, LoRA and other families do to the engine's throughput, on dummy weights."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.adapters import write_random_adapter
from benchmarks.gpu import machine, model
from benchmarks.gpu.harness import Row, Setup
from benchmarks.gpu.model import Load
from jaxserve import LoRARequest
from jaxserve.models.registry import read_spec

LORA_TARGET = 0.75  # of the base model's throughput

_ADAPTERS, _RANK = 8, 16
QUANTISED: dict[str, dict[str, Any]] = {
    "fp8 KV": {"kv_cache_dtype": "fp8"},
    "int8 KV": {"kv_cache_dtype": "int8_per_token_head"},
    "int8 weights": {"quantization": "int8"},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "Gemma 3 4B": {
        "model_type": "gemma3_text",
        "vocab_size": 262208,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1024,
    },
    "12 layers of Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}


def measure(setup: Setup) -> Iterator[Row]:
    load = model.TOY_LOAD if setup.toy else model.FULL_LOAD._replace(users=32)
    base = _throughput(load, setup)

    def beside_base(name: str, rate: float) -> Row:
        return {"name": name, "output_tokens_per_s": rate, "share_of_base": rate / base}

    yield beside_base("base", base)
    row = beside_base(f"{_ADAPTERS} adapters", _throughput_with_adapters(load, setup))
    yield row | machine.against_target(row["share_of_base"], LORA_TARGET)
    if setup.toy:  # The rest is the same code with other settings, and each engine takes seconds.
        return
    for name, settings in QUANTISED.items():
        yield beside_base(name, _throughput(load, setup, **settings))
    for name, config in FAMILIES.items():
        rate = _throughput(load._replace(config=config), setup)
        yield {"name": name, "output_tokens_per_s": rate}


def _throughput_with_adapters(load: Load, setup: Setup) -> float:
    spec = read_spec(load.config)
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            write_random_adapter(Path(folder, str(n)), spec, _RANK, n) for n in range(_ADAPTERS)
        ]
        adapters = [LoRARequest(path.name, 1 + n, path) for n, path in enumerate(paths)]
        in_turn = [adapters[user % _ADAPTERS] for user in range(load.users)]
        slots = {"max_loras": _ADAPTERS, "max_lora_rank": _RANK}
        return _throughput(load, setup, in_turn, enable_lora=True, **slots)


def _throughput(
    load: Load, setup: Setup, adapters: list[LoRARequest] | None = None, **settings: Any
) -> float:
    with model.dummy_engine(load, machine.feature_backend(setup), setup, **settings) as llm:
        _loading_adapters, *seconds = (
            model.time_generating(llm, load, load.users, load.tokens_out, adapters)
            for _ in range(1 + load.repeats)
        )
    return load.users * load.tokens_out / statistics.median(seconds)
