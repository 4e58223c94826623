"""`hf_overrides`: an override changes what it names and nothing else.

transformers 4 keeps RoPE in `rope_theta` and `rope_scaling`, and transformers 5 in
`rope_parameters`. A config may have either spelling, and an override the other.
"""

from typing import Any

from jaxserve.errors import StartupError
from jaxserve.utils.checks import brief

Options = dict[str, Any]

_FULL, _WINDOWED = "full_attention", "sliding_attention"
# Where two of these say the same, the later wins.
_ROPE_KEYS = "rope_theta", "rope_local_base_freq", "rope_parameters", "rope_scaling"
_OF_THE_WHOLE = "model_type", "architectures"
_NOT_SCALING = "rope_theta", "partial_rotary_factor"
_BESIDE_ROPE = "partial_rotary_factor", "original_max_position_embeddings"  # Or within it.
_OF_FULL_LAYERS = {
    "head_dim": "global_head_dim",
    "num_key_value_heads": "num_global_key_value_heads",
}
_SHAPING_LAYERS = {*_OF_FULL_LAYERS.values(), "num_hidden_layers", "layer_types"}
_HIDDEN_BY = {
    "num_experts": ["num_local_experts"],
    "num_local_experts": ["num_experts"],
    "sliding_window_pattern": ["layer_types", "_sliding_window_pattern"],
    "use_sliding_window": ["layer_types"],
    "max_window_layers": ["layer_types"],
    "full_attention_interval": ["layer_types"],
    "full_attn_idxs": ["layer_types"],
    "hybrid_override_pattern": ["layers_block_type"],
    "no_rope_layer_interval": ["no_rope_layers"],
    "intermediate_size": ["block_ff_dim"],
    "tie_word_embeddings": ["tie_embedding"],
    "partial_rotary_factor": ["rotary_dim"],
    "rotary_dim": ["partial_rotary_factor"],
}


def apply_overrides(config: Options, overrides: Options) -> Options:
    """A multimodal model's text settings may be named with or without `text_config`."""
    overrides = dict(overrides)
    of_text = overrides.pop("text_config", {})
    if not isinstance(of_text, dict):
        raise StartupError(f"hf_overrides: text_config must be an object, not {brief(of_text)}")
    if not isinstance(text_config := config.get("text_config"), dict):
        return _override(config, overrides | of_text)

    of_text = {
        key: value
        for key, value in overrides.items()
        if key not in _OF_THE_WHOLE and (key in text_config or key not in config)
    } | of_text
    # An entry outside `text_config` would hide the one within it.
    outer = {
        key: value
        for key, value in (of_text | overrides).items()
        if key in config and (key in overrides or key not in _OF_THE_WHOLE)
    }
    return config | outer | {"text_config": _override(text_config, of_text)}


def with_one_rope_spelling(config: Options) -> Options:
    """People add `rope_scaling` to a config of transformers 5, which then drops its theta."""
    if config.get("rope_scaling") and config.get("rope_parameters"):
        return _with_rope(config, {})
    return config


def _override(config: Options, overrides: Options) -> Options:
    others = {key: value for key, value in overrides.items() if key not in _ROPE_KEYS}
    config = _without_what_would_hide(config, others) | others
    if len(others) == len(overrides):
        return config
    config = _with_rope(config, overrides)
    named = {key for rope in overrides.values() if isinstance(rope, dict) for key in rope}
    rope = config["rope_parameters"]
    return config | {
        key: rope[key] for key in _BESIDE_ROPE if key in named & rope.keys() & config.keys()
    }


def _without_what_would_hide(config: Options, overrides: Options) -> Options:
    """transformers 5 saves some entries under other names, and others that it derived."""
    hiding = {name for key in overrides for name in _HIDDEN_BY.get(key, ())}
    config = {key: value for key, value in config.items() if key not in hiding}
    depth, kinds = overrides.get("num_hidden_layers"), config.get("layer_types")
    if isinstance(depth, int) and isinstance(kinds, list):
        config["layer_types"] = kinds[:depth] if depth <= len(kinds) else None
    stale = {key for key in _BESIDE_ROPE if key in hiding or key in overrides}
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := config.get(key), dict) and stale & rope.keys():
            config[key] = {name: value for name, value in rope.items() if name not in stale}
            config[key] |= {name: overrides[name] for name in stale & overrides.keys()}
    return _with_layer_sizes_named(config) if overrides.keys() & _SHAPING_LAYERS else config


def _with_layer_sizes_named(config: Options) -> Options:
    """transformers 5 saves the sizes of Gemma 4's full layers layer by layer."""
    if not isinstance(by_layer := config.get("per_layer_config"), dict) or not by_layer:
        return config
    first, *others = by_layer.values()
    if any(own != first for own in others) or not first.keys() <= _OF_FULL_LAYERS.keys():
        raise StartupError("hf_overrides can't reshape a model whose per_layer_config is irregular")
    rest = {key: value for key, value in config.items() if key != "per_layer_config"}
    sizes = {"head_dim": config.get("head_dim")} | first
    return rest | {_OF_FULL_LAYERS[key]: value for key, value in sizes.items()}


def _with_rope(config: Options, overrides: Options) -> Options:
    """Gives it as transformers 5 spells it."""
    ropes: dict[str, Options] = {_FULL: {}, _WINDOWED: {}}
    stated = {key: config[key] for key in _ROPE_KEYS if config.get(key) is not None}
    for source in (stated, overrides):
        for key in filter(source.__contains__, _ROPE_KEYS):
            for kind, change in _rope_changes(key, source[key]).items():
                ropes[kind] = _changed_rope(ropes[kind], change)
    has_two = ropes[_WINDOWED] or str(config.get("model_type")).startswith(("gemma3", "gemma4"))
    ropes = {kind: {"rope_type": "default"} | rope for kind, rope in ropes.items()}
    rest = {key: value for key, value in config.items() if key not in _ROPE_KEYS}
    return rest | {"rope_parameters": ropes if has_two else ropes[_FULL]}


def _rope_changes(key: str, value: Any) -> dict[str, Options]:
    """By kind of layer."""
    if key in ("rope_theta", "rope_local_base_freq"):
        return {_FULL if key == "rope_theta" else _WINDOWED: {"rope_theta": value}}
    if value in (None, {}):
        return {_FULL: {"rope_type": "default"}}
    if not isinstance(value, dict):
        raise StartupError(f"config.json: {key} must be an object, not {brief(value)}")
    by_kind = {
        kind: value[kind] for kind in (_FULL, _WINDOWED) if isinstance(value.get(kind), dict)
    }
    return by_kind or {_FULL: value}


def _changed_rope(rope: Options, change: Options) -> Options:
    """Another type of scaling takes none of the old one's options."""
    change = dict(change)
    if "type" in change and change.get("rope_type", "default") == "default":
        change["rope_type"] = change.pop("type")  # Its older name.
    if change.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
        rope = {key: rope[key] for key in _NOT_SCALING if key in rope}
    return rope | change
