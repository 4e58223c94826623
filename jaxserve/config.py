"""The engine's settings. Command-line flags and `LLM(...)` arguments both derive from them."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from jaxserve.checks import brief, is_integer, is_number
from jaxserve.errors import StartupError
from jaxserve.speculative_config import SpeculativeConfig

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
    override_generation_config: dict | None = _setting(
        None, "Sampling defaults that win over those, as JSON."
    )
    hf_overrides: dict | None = _setting(None, "Entries that replace config.json's, as JSON.")
    seed: int = _setting(0, "Seeds the requests that bring no seed, and dummy weights.", minimum=0)
    max_model_len: int | None = _setting(
        None, "Most tokens in a request, prompt and output. -1 is the most that fit.", minimum=-1
    )
    max_num_batched_tokens: int | None = _setting(None, "Token budget of one step.")
    max_num_seqs: int | None = _setting(None, "Most requests running at once.")
    max_logprobs: int = _setting(
        20, "Most top logprobs a request may ask for. -1 is no cap.", minimum=-1
    )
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
    speculative_config: SpeculativeConfig | None = _setting(
        None, "Speculative decoding, as vLLM's JSON."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            parsed = SpeculativeConfig.parse(self.speculative_config)
            object.__setattr__(self, "speculative_config", parsed)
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
        for name in ("long_prefill_token_threshold", "max_num_batched_tokens", "block_size"):
            if self.speculative_config and getattr(self, name) == 1:
                raise StartupError(f"speculative_config has no room for a draft if {name} is 1")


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
    max_drafts: int = 0
    """For one request in one step."""
    max_step_drafts: int = 0
    """For all requests together. Each needs a row of logits."""
    kv_lookahead: int = 0
    """How many later tokens the KV at a position depends on, as an EAGLE head's does."""

    @property
    def max_picks(self) -> int:
        return min(self.max_num_seqs + self.max_step_drafts, self.max_num_batched_tokens)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
