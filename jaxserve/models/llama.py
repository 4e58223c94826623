"""The Llama family: what its config means, and what its tensors are called."""

import copy
import math
from dataclasses import fields
from typing import Any

from jaxserve.checks import brief, is_integer, is_number
from jaxserve.errors import StartupError
from jaxserve.models.rope import Llama3Scaling, Rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURE = "LlamaForCausalLM"

_TENSOR_NAMES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}

# Options that would change the output, with the one value that is implemented.
_FIXED_OPTIONS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "sliding_window": None,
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


def tensor_name(parameter: str) -> str:
    layer, _, name = parameter.rpartition(".")
    return (f"model.{layer}." if layer else "") + _TENSOR_NAMES[name] + ".weight"


def read_spec(config_json: dict[str, Any]) -> ModelSpec:
    """Refuses, by name, whatever the decoder would run wrongly."""
    architectures = config_json.get("architectures") or [ARCHITECTURE]
    if architectures != [ARCHITECTURE] or config_json.get("model_type") != "llama":
        raise StartupError(
            f"architectures={config_json.get('architectures')!r} with "
            f"model_type={config_json.get('model_type')!r} is not implemented; "
            f"{ARCHITECTURE} is"
        )
    _refuse_unimplemented(config_json)
    for key in _SIZES.values():
        if (size := config_json.get(key)) is not None and not (is_integer(size) and size > 0):
            raise StartupError(f"config.json: {key} must be a positive integer, not {brief(size)}")
    config = _with_defaults(config_json)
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
    )


def _refuse_unimplemented(options: dict[str, Any]) -> None:
    for key, implemented in _FIXED_OPTIONS.items():
        if options.get(key) not in (None, implemented):
            raise StartupError(f"config.json: {key}={brief(options[key])} is not implemented")


def _with_defaults(config_json: dict[str, Any]) -> dict[str, Any]:
    """transformers knows the defaults, and each way its versions have spelled RoPE's options."""
    from transformers import LlamaConfig

    try:
        return LlamaConfig.from_dict(copy.deepcopy(config_json)).to_dict()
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
