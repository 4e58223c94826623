"""What a family's `config.json` means, as transformers 4 or 5 wrote it."""

import copy
import math
from dataclasses import fields
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.models.family import Family
from jaxserve.models.overrides import with_one_rope_spelling
from jaxserve.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from jaxserve.models.spec import Experts, ModelSpec
from jaxserve.utils.checks import brief, is_integer, is_number

Options = dict[str, Any]

# Options that would change the output, with the one value that is implemented.
_FIXED_OPTIONS: Options = {
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "per_layer_config": {},
    "quantization_config": None,
}
_ACTIVATIONS = {"silu": {"hidden_act": "silu"}, "gelu": {"hidden_activation": "gelu_pytorch_tanh"}}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
_WINDOWED, _FULL = "sliding_attention", "full_attention"


def read_sizes(config_json: Options, family: Family) -> ModelSpec:
    _refuse_others(config_json, _FIXED_OPTIONS | _ACTIVATIONS[family.activation])
    if not family.has_qkv_bias:
        _refuse_others(config_json, {"attention_bias": False})
    for key in (*_SIZES.values(), "max_position_embeddings"):
        if config_json.get(key) is not None:
            _count(config_json, key)
    config = _with_defaults(config_json, family)
    config["head_dim"] = (
        config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    )
    if config["num_attention_heads"] % config["num_key_value_heads"] or config["head_dim"] % 2:
        raise StartupError(
            "config.json: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even"
        )
    windowed_layers, ropes = _windowed_layers(config, family), config["rope_parameters"]
    rope, window_rope = (_read_rope(ropes.get(kind, ropes), config) for kind in (_FULL, _WINDOWED))
    length = config["max_position_embeddings"]
    return ModelSpec(
        **{name: config[key] for name, key in _SIZES.items()},
        family=family,
        norm_epsilon=_positive(config, "rms_norm_eps"),
        attention_scale=_positive(config, "query_pre_attn_scalar", config["head_dim"]) ** -0.5,
        rope=rope,
        # Gemma 3 alone has a RoPE for each kind of layer, and states its length after scaling.
        max_positions=length if _FULL in ropes else rope.stretch(length),
        tied_embeddings=config["tie_word_embeddings"],
        window=_count(config, "sliding_window") if windowed_layers else None,
        windowed_layers=windowed_layers,
        window_rope=window_rope,
        experts=_read_experts(config) if family.has_experts else None,
    )


def _refuse_others(options: Options, implemented: Options) -> None:
    for key, value in implemented.items():
        if options.get(key) not in (None, value):
            raise StartupError(f"config.json: {key}={brief(options[key])} is not implemented")


def _with_defaults(config_json: Options, family: Family) -> Options:
    """transformers knows the defaults, and each way its versions have spelled RoPE's options."""
    import transformers

    options = {
        key: value
        for key, value in with_one_rope_spelling(config_json).items()
        if key != "model_type"
    }
    try:
        config_class = getattr(transformers, family.config_class)
        return config_class.from_dict(copy.deepcopy(options)).to_dict()
    except Exception as error:  # Its validators raise types of their own.
        raise StartupError(f"config.json: {' '.join(str(error).split())}") from error


def _windowed_layers(config: Options, family: Family) -> frozenset[int]:
    """Qwen's configs name a window even if no layer uses it."""
    kinds = config.get("layer_types") or [_WINDOWED] * config["num_hidden_layers"]
    for kind in kinds:
        if kind not in (_WINDOWED, _FULL):
            raise StartupError(f"config.json: layer_types of {brief(kind)} are not implemented")
    if _WINDOWED not in kinds or config.get("sliding_window") is None:
        return frozenset()
    if not family.has_windows:
        if config.get("use_sliding_window") is False:
            return frozenset()
        _refuse_others(config, {"sliding_window": None})
    return frozenset(index for index, kind in enumerate(kinds) if kind == _WINDOWED)


def _read_experts(config: Options) -> Experts:
    count = _count(config, "num_local_experts" if "num_local_experts" in config else "num_experts")
    if (top_k := _count(config, "num_experts_per_tok")) > count:
        raise StartupError(f"config.json: num_experts_per_tok exceeds the {count} experts")
    step = _count(config, "decoder_sparse_step")
    return Experts(
        count=count,
        top_k=top_k,
        mlp_size=_count(config, "moe_intermediate_size"),
        renormalize=config["norm_topk_prob"],
        layers=frozenset(range(step - 1, config["num_hidden_layers"], step))
        - set(config["mlp_only_layers"]),
    )


def _read_rope(options: Options, config: Options) -> Rope:
    _refuse_others(options, _FIXED_OPTIONS)
    theta, kind = _positive(options, "rope_theta"), options["rope_type"]
    match options.get("type", kind) if kind == "default" else kind:
        case "default":
            if options.get("factor") not in (None, 1):
                raise StartupError("config.json: rope_scaling has a factor but names no rope_type")
            return Rope(theta)
        case "linear":
            return Rope(theta, LinearScaling(_positive(options, "factor")))
        case "llama3":
            scaling = Llama3Scaling(*(_positive(options, f.name) for f in fields(Llama3Scaling)))
            if scaling.low_freq_factor > scaling.high_freq_factor:
                raise StartupError("config.json: low_freq_factor exceeds high_freq_factor")
            return Rope(theta, scaling)
        case "yarn":
            return Rope(theta, _read_yarn(options, config["max_position_embeddings"]))
        case other:
            raise StartupError(f"config.json: rope_scaling of type {other!r} is not implemented")


def _read_yarn(options: Options, max_positions: int) -> YarnScaling:
    original = _positive(options, "original_max_position_embeddings", max_positions)
    factor = _positive(options, "factor", max_positions / original)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = magnitude(1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        own, common = (_positive(options, key) for key in ("mscale", "mscale_all_dim"))
        usual = magnitude(own) / magnitude(common)
    return YarnScaling(
        factor=factor,
        original_max_position_embeddings=original,
        attention_factor=_positive(options, "attention_factor", usual),
        beta_fast=_positive(options, "beta_fast", 32),
        beta_slow=_positive(options, "beta_slow", 1),
        truncate=bool(options.get("truncate", True)),
    )


def _count(options: Options, key: str) -> int:
    if not (is_integer(value := options[key]) and value > 0):
        raise StartupError(f"config.json: {key} must be a positive integer, not {brief(value)}")
    return value


def _positive(options: Options, key: str, default: float | None = None) -> float:
    value = default if options.get(key) is None else options[key]
    if value is None or not (is_number(value) and 0 < value < math.inf):
        raise StartupError(f"config.json: {key} must be a positive number, not {brief(value)}")
    return float(value)
