"""The engine's settings. Command-line flags and `LLM(...)` arguments both derive from them."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from jaxserve.config.images import check_media_sources, image_limit
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.config.structured_outputs import check_structured_outputs_config
from jaxserve.errors import StartupError
from jaxserve.utils.checks import brief, is_integer, is_number

logger = logging.getLogger(__name__)

AttentionBackend = Literal["auto", "mosaic", "triton", "cpu", "xla"]
Quantization = Literal[
    None, "int8", "fp8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors",
    "modelopt", "modelopt_fp4", "mxfp4", "gpt_oss_mxfp4",
]  # fmt: skip
KvCacheDtype = Literal["auto", "fp8", "fp8_e4m3", "int8_per_token_head"]
SchedulingPolicy = Literal["fcfs", "priority"]


def _setting(default: Any, help: str, minimum: int = 1, maximum: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What the user asked for. `None` leaves the choice to the model and the device."""

    model: str
    runner: Literal["auto", "generate", "pooling"] = _setting(
        "auto", "Whether the model writes text or gives vectors. auto goes by its files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = _setting(
        "auto", "Use any model as an embedder, or one with a head as a classifier."
    )
    pooler_config: dict | None = _setting(
        None, "A pooling_type and a use_activation that win over the model's, as JSON."
    )
    revision: str | None = _setting(None, "Branch, tag or commit of the model on the Hub.")
    tokenizer: str | None = _setting(None, "Hub name or folder of a tokenizer, if not the model's.")
    tokenizer_revision: str | None = _setting(None, "The same for the tokenizer, if it differs.")
    download_dir: str | None = _setting(None, "Where files from the Hub are kept.")
    allow_control_tokens: bool = _setting(
        False, "Let users' and tools' messages spell the chat template's control tokens."
    )
    skip_tokenizer_init: bool = _setting(False, "Load no tokenizer: token ids in, and out.")
    dtype: Literal["auto", "bfloat16", "float32"] = _setting(
        "auto", "Type of the weights and KV. auto is bfloat16 wherever that is fast."
    )
    quantization: Quantization = _setting(
        None, "int8, fp8 and int4 round weights as they load. A quantised checkpoint needs none."
    )
    kv_cache_dtype: KvCacheDtype = _setting(
        "auto", "A byte a value, for twice the context. auto is dtype."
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
    tensor_parallel_size: int = _setting(1, "Devices to split the weights and the KV pool over.")
    seed: int | None = _setting(
        None,
        "Seeds the requests that bring no seed, and dummy weights.",
        minimum=0,
    )
    max_model_len: int | None = _setting(
        None, "Most tokens in a request, prompt and output. -1 is the most that fit.", minimum=-1
    )
    max_num_batched_tokens: int | None = _setting(None, "Token budget of one step.")
    target_itl_ms: float | None = _setting(
        None, "Size each step's prefill to hold running streams to this gap."
    )
    max_num_seqs: int | None = _setting(None, "Most requests running at once.")
    max_logprobs: int = _setting(
        20, "Most top logprobs a request may ask for. -1 is no cap.", minimum=-1
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _setting(
        "raw_logprobs", "processed_logprobs are of the distribution that was sampled."
    )
    block_size: int = _setting(16, "Tokens in a block of the KV pool.")
    gpu_memory_utilization: float = _setting(
        0.92, "Share of the card for weights, KV and work.", maximum=1
    )
    kv_cache_memory_bytes: int | None = _setting(None, "Size of the KV pool in bytes.")
    num_gpu_blocks_override: int | None = _setting(None, "Size of the KV pool in blocks.")
    kv_offloading_size: float | None = _setting(None, "GiB of host memory for evicted KV blocks.")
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
    enable_lora: bool = _setting(False, "Let requests bring LoRA adapters.")
    max_loras: int = _setting(
        1, "Most adapters in one batch. Others wait their turn.", maximum=1024
    )
    max_lora_rank: int = _setting(16, "Largest rank of an adapter.", maximum=512)
    lora_target_modules: tuple | None = _setting(
        None, "The modules that adapters may change, such as q_proj or experts. By default, all."
    )
    language_model_only: bool = _setting(False, "Load no vision tower, and refuse images.")
    limit_mm_per_prompt: dict | None = _setting(
        None, 'Most images in a request, as JSON: {"image": 4}. By default, 100.'
    )
    mm_processor_kwargs: dict | None = _setting(
        None, "Entries that replace preprocessor_config.json's, as JSON."
    )
    allowed_media_domains: tuple | None = _setting(
        None, "The hosts that images may be fetched from. By default, none."
    )
    allowed_local_media_path: str | None = _setting(
        None, "The folder that file: URLs may name images in. By default, none."
    )
    speculative_config: SpeculativeConfig | None = _setting(
        None, "Speculative decoding, as vLLM's JSON."
    )
    structured_outputs_config: dict | None = _setting(
        None, "Defaults for structured output, as vLLM's JSON."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            parsed = SpeculativeConfig.parse(self.speculative_config)
            object.__setattr__(self, "speculative_config", parsed)
        if isinstance(self.dtype, str) and self.dtype in ("half", "float16"):
            logger.info("dtype %s is taken as auto: the kernels work in bfloat16", self.dtype)
            object.__setattr__(self, "dtype", "auto")
        for name in ("lora_target_modules", "allowed_media_domains"):
            if isinstance(names := getattr(self, name), list):
                object.__setattr__(self, name, tuple(names))
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, setting.name, value := os.fspath(value))
            if expected := _unmet(value, setting.type, setting.metadata):
                raise StartupError(f"{setting.name} must be {expected}, not {brief(value)}")
            if is_integer(value):  # NumPy's would overflow in byte counts.
                object.__setattr__(self, setting.name, int(value))
        check_structured_outputs_config(self.structured_outputs_config or {})
        image_limit(self.limit_mm_per_prompt)
        check_media_sources(self.allowed_media_domains or (), self.allowed_local_media_path)
        for name in ("revision", "tokenizer_revision", "download_dir"):
            if getattr(self, name) == "":
                raise StartupError(f"{name} can't be empty")
        if self.max_model_len == 0:
            raise StartupError("max_model_len must be positive, or -1 for the most that fit")
        for name in ("long_prefill_token_threshold", "target_itl_ms"):
            if getattr(self, name) and not self.enable_chunked_prefill:
                raise StartupError(f"{name} needs enable_chunked_prefill")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise StartupError("kv_offloading_size needs enable_prefix_caching")
        for name in ("long_prefill_token_threshold", "max_num_batched_tokens", "block_size"):
            if self.speculative_config and getattr(self, name) == 1:
                raise StartupError(f"speculative_config has no room for a draft if {name} is 1")

    @property
    def max_images(self) -> int:
        """In one request. With 0, no vision tower is needed."""
        return 0 if self.language_model_only else image_limit(self.limit_mm_per_prompt)


def _unmet(value: Any, kind: Any, bounds: Mapping[str, Any]) -> str | None:
    """What a setting of this type must be, if the value isn't that."""
    options = get_args(kind) or (kind,)
    if get_origin(kind) is Literal:
        return None if value in options else "one of " + ", ".join(filter(None, options))
    if value is None and type(None) in options:
        return None
    minimum, maximum = bounds.get("minimum"), bounds.get("maximum", math.inf)
    at_most = f" and at most {maximum}" if maximum < math.inf else ""
    if int in options:
        fits = is_integer(value) and minimum <= value <= maximum
        return None if fits else f"an integer >= {minimum}{at_most}"
    if float in options:
        fits = is_number(value) and 0 < value <= maximum and value < math.inf
        return None if fits else f"above 0{at_most}"
    return None if isinstance(value, options[0]) else f"a {options[0].__name__}"
