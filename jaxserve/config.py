"""The engine's settings. Command-line flags and `LLM(...)` arguments both derive from them."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from jaxserve.checks import brief, is_integer, is_number
from jaxserve.errors import StartupError

AttentionBackend = Literal["auto", "mosaic", "triton", "cpu", "xla"]
SchedulingPolicy = Literal["fcfs", "priority"]


def _setting(default: Any, help: str, minimum: int = 1) -> Any:
    return field(default=default, metadata={"help": help, "minimum": minimum})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What the user asked for. `None` leaves the choice to the model and the device."""

    model: str
    tokenizer: str | None = _setting(None, "Hub name or folder of a tokenizer, if not the model's.")
    dtype: Literal["auto", "bfloat16", "float32"] = _setting(
        "auto", "Type of the weights and KV. auto is bfloat16 wherever that is fast."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _setting(
        "auto", "dummy makes random weights, and needs only config.json."
    )
    generation_config: str = _setting(
        "auto", "Sampling defaults: auto (the model's), vllm (neutral), or a folder."
    )
    seed: int = _setting(0, "Seeds the requests that bring no seed, and dummy weights.", minimum=0)
    max_model_len: int | None = _setting(
        None, "Most tokens in a request, prompt and output. -1 is the most that fit.", minimum=-1
    )
    max_num_batched_tokens: int | None = _setting(None, "Token budget of one step.")
    max_num_seqs: int | None = _setting(None, "Most requests running at once.")
    max_logprobs: int = _setting(20, "Most top logprobs a request may ask for.", minimum=0)
    block_size: int = _setting(16, "Tokens in a block of the KV pool.")
    gpu_memory_utilization: float = _setting(0.92, "Share of the card for weights, KV and work.")
    kv_cache_memory_bytes: int | None = _setting(None, "Size of the KV pool in bytes.")
    num_gpu_blocks_override: int | None = _setting(None, "Size of the KV pool in blocks.")
    long_prefill_token_threshold: int = _setting(
        0, "Most tokens of one request in a step. 0 is no cap.", minimum=0
    )
    scheduling_policy: SchedulingPolicy = _setting(
        "fcfs", "priority serves smaller priority numbers first."
    )
    enable_prefix_caching: bool = _setting(True, "Reuse the KV of prefixes seen before.")
    enable_chunked_prefill: bool = _setting(True, "Spread a long prompt over several steps.")
    async_scheduling: bool = _setting(True, "Schedule the next step while this one runs.")
    attention_backend: AttentionBackend = _setting(
        "auto", "auto takes the fastest that passes its start-up check."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, setting.name, value := os.fspath(value))
            if expected := _unmet(value, setting.type, setting.metadata.get("minimum", 1)):
                raise StartupError(f"{setting.name} must be {expected}, not {brief(value)}")
            if is_integer(value):  # NumPy's would overflow in byte counts.
                object.__setattr__(self, setting.name, int(value))
        if self.max_model_len == 0:
            raise StartupError("max_model_len must be positive, or -1 for the most that fit")
        if self.long_prefill_token_threshold and not self.enable_chunked_prefill:
            raise StartupError("long_prefill_token_threshold needs enable_chunked_prefill")


def _unmet(value: Any, kind: Any, minimum: int) -> str | None:
    """What a setting of this type must be, if the value isn't that."""
    options = get_args(kind) or (kind,)
    if get_origin(kind) is Literal:
        return None if value in options else "one of " + ", ".join(options)
    if value is None and type(None) in options:
        return None
    if int in options:
        return None if is_integer(value) and value >= minimum else f"an integer >= {minimum}"
    if float in options:
        return None if is_number(value) and 0 < value <= 1 else "above 0 and at most 1"
    return None if isinstance(value, options[0]) else f"a {options[0].__name__}"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that the engine settled on. The scheduler and the compiled steps share them."""

    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    block_size: int
    num_blocks: int

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
