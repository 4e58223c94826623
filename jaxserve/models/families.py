"""The families of model that the decoder runs, and what their configs mean."""

import copy
import math
from dataclasses import dataclass, fields
from typing import Any

from jaxserve.checks import brief, is_integer, is_number
from jaxserve.errors import StartupError
from jaxserve.models.rope import Llama3Scaling, Rope
from jaxserve.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Family:
    config_class: str
    """transformers' class that knows the defaults."""
    has_qkv_bias: bool = False
    has_qk_norm: bool = False


LLAMA = Family(config_class="LlamaConfig")
QWEN2 = Family(config_class="Qwen2Config", has_qkv_bias=True)
QWEN3 = Family(config_class="Qwen3Config", has_qk_norm=True)  # Drafters' layers only.

# By `model_type`, with the architecture. MiMo is Qwen2 with an MTP head beside it.
_SERVED = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "qwen2": ("Qwen2ForCausalLM", QWEN2),
    "mimo": ("MiMoForCausalLM", QWEN2),
}

# Options that would change the output, with the one value that is implemented.
_FIXED_OPTIONS = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "use_mrope": False,
    "dual_chunk_attention_config": None,
    "per_layer_config": {},
    "quantization_config": None,
}

_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
}


def read_spec(config_json: dict[str, Any]) -> ModelSpec:
    """Refuses, by name, whatever the decoder would run wrongly."""
    architectures, model_type = config_json.get("architectures"), config_json.get("model_type")
    architecture, family = _SERVED.get(str(model_type), (None, None))
    if family is None or (architectures and architectures != [architecture]):
        raise StartupError(
            f"architectures={architectures!r} with model_type={model_type!r} is not implemented; "
            f"these are: {', '.join(name for name, _ in _SERVED.values())}"
        )
    return read_sizes(config_json, family)


def read_sizes(config_json: dict[str, Any], family: Family) -> ModelSpec:
    _refuse_unimplemented(config_json)
    if config_json.get("attention_bias") and not family.has_qkv_bias:
        raise StartupError("config.json: attention_bias=True is not implemented")
    for key in _SIZES.values():
        if (size := config_json.get(key)) is not None and not (is_integer(size) and size > 0):
            raise StartupError(f"config.json: {key} must be a positive integer, not {brief(size)}")
    config = _with_defaults(config_json, family)
    config["head_dim"] = (
        config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    )
    # Qwen's configs name a window even if no layer uses it.
    if config.get("sliding_window") and "sliding_attention" in config.get(
        "layer_types", ["sliding_attention"]
    ):
        raise StartupError(
            f"config.json: sliding_window={brief(config['sliding_window'])} is not implemented"
        )
    _refuse_unimplemented(config["rope_parameters"])
    if config["num_attention_heads"] % config["num_key_value_heads"] or config["head_dim"] % 2:
        raise StartupError(
            "config.json: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even"
        )
    return ModelSpec(
        **{name: config[key] for name, key in _SIZES.items()},
        norm_epsilon=_positive(config, "rms_norm_eps"),
        rope=_read_rope(config["rope_parameters"]),
        tied_embeddings=config["tie_word_embeddings"],
        has_qkv_bias=family.has_qkv_bias,
        has_qk_norm=family.has_qk_norm,
    )


def _refuse_unimplemented(options: dict[str, Any]) -> None:
    for key, implemented in _FIXED_OPTIONS.items():
        if options.get(key) not in (None, implemented):
            raise StartupError(f"config.json: {key}={brief(options[key])} is not implemented")


def _with_defaults(config_json: dict[str, Any], family: Family) -> dict[str, Any]:
    """transformers knows the defaults, and each way its versions have spelled RoPE's options."""
    import transformers

    try:
        return (
            getattr(transformers, family.config_class)
            .from_dict(copy.deepcopy(config_json))
            .to_dict()
        )
    except Exception as error:  # Its validators raise types of their own.
        raise StartupError(f"config.json: {' '.join(str(error).split())}") from error


def _read_rope(options: dict[str, Any]) -> Rope:
    theta = _positive(options, "rope_theta")
    match options["rope_type"]:
        case "default":
            if options.get("factor") not in (None, 1):
                raise StartupError("config.json: rope_scaling has a factor but names no rope_type")
            return Rope(theta)
        case "llama3":
            scaling = Llama3Scaling(*(_positive(options, f.name) for f in fields(Llama3Scaling)))
            if scaling.low_freq_factor > scaling.high_freq_factor:
                raise StartupError("config.json: low_freq_factor exceeds high_freq_factor")
            return Rope(theta, scaling)
        case other:
            raise StartupError(f"config.json: rope_scaling of type {other!r} is not implemented")


def _positive(options: dict[str, Any], key: str) -> float:
    if not (is_number(value := options[key]) and 0 < value < math.inf):
        raise StartupError(f"config.json: {key} must be a positive number, not {brief(value)}")
    return float(value)
