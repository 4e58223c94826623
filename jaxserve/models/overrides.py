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
_HIDDEN_BY = {
    "num_experts": ["num_local_experts"],
    "num_local_experts": ["num_experts"],
    "sliding_window_pattern": ["layer_types", "_sliding_window_pattern"],
    "use_sliding_window": ["layer_types"],
    "max_window_layers": ["layer_types"],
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
    return config if len(others) == len(overrides) else _with_rope(config, overrides)


def _without_what_would_hide(config: Options, overrides: Options) -> Options:
    """transformers 5 saves some entries under other names, and others that it derived."""
    hiding = {name for key in overrides for name in _HIDDEN_BY.get(key, ())}
    config = {key: value for key, value in config.items() if key not in hiding}
    depth, kinds = overrides.get("num_hidden_layers"), config.get("layer_types")
    if isinstance(depth, int) and isinstance(kinds, list):
        config["layer_types"] = kinds[:depth] if depth <= len(kinds) else None
    return config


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
