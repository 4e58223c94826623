"""Reads a `config.json`, as transformers 4 or 5 wrote it."""

import copy
import math
from dataclasses import fields, replace
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.layers.moe import Groups, Mixture
from jaxserve.layers.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    Rope,
    YarnScaling,
)
from jaxserve.models.overrides import with_one_rope_spelling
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
}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
WINDOWED, FULL = "sliding_attention", "full_attention"
ANY = object()
"""In a family's `implemented`, for an entry that it reads, and that others refuse."""


class ConfigJson:
    """A model's entries, with transformers' defaults. Each reader refuses a bad value by name.

    Args:
        given: the file's contents.
        class_name: transformers' class for them.
        implemented: entries that would change the output, each with the one value that is allowed.
    """

    def __init__(self, given: Options, class_name: str, implemented: Options) -> None:
        self._implemented = _FIXED_OPTIONS | implemented
        _refuse_others(given, self._implemented)
        for key in (*_SIZES.values(), "max_position_embeddings"):
            if given.get(key) is not None:
                _count(given, key)
        self.entries = entries = _with_defaults(given, class_name)
        heads = entries["num_attention_heads"]
        entries["head_dim"] = entries.get("head_dim") or entries["hidden_size"] // heads
        _check_heads(entries)

    def count(self, key: str, least: int = 1) -> int:
        return _count(self.entries, key, least)

    def optional(self, key: str) -> float | None:
        """A positive number, or None."""
        return None if self.entries.get(key) is None else self.positive(key)

    def mixture(
        self, size: str, count: str = "num_local_experts", top_k: str = "num_experts_per_tok"
    ) -> Mixture:
        """From the entries of these names."""
        mixture = Mixture(self.count(count), self.count(top_k), self.count(size))
        if mixture.top_k > mixture.num_experts:
            raise StartupError(f"config.json: {top_k} exceeds the {mixture.num_experts} experts")
        return mixture

    def positive(self, key: str, default: float | None = None) -> float:
        return _positive(self.entries, key, default)

    def groups(self, mixture: Mixture) -> Groups:
        groups = Groups(self.count("n_group"), self.count("topk_group"))
        size, rest = divmod(mixture.num_experts, groups.total)
        if rest or size < 2 or groups.chosen > groups.total or size * groups.chosen < mixture.top_k:
            raise StartupError(
                f"config.json: n_group={groups.total} and topk_group={groups.chosen} don't suit "
                f"{mixture.top_k} of {mixture.num_experts} experts"
            )
        return groups

    def layer_types(self, *allowed: str, key: str = "layer_types") -> tuple[str, ...]:
        """For a hybrid. Its snapshots lie in the KV pool, so some layer must have pages."""
        kinds = tuple(self.entries[key])
        if others := [kind for kind in kinds if kind not in allowed]:
            raise StartupError(f"config.json: {key} of {brief(others[0])} are not implemented")
        if len(kinds) != self.entries.get("num_hidden_layers", len(kinds)) or FULL not in kinds:
            raise StartupError(f"config.json: {key} must list every layer, and some {FULL}")
        return kinds

    def with_entries(self, **entries: Any) -> "ConfigJson":
        """For a family that names some of the usual ones otherwise."""
        changed = copy.copy(self)
        changed.entries = self.entries | entries
        return changed

    def within(self, key: str) -> "ConfigJson":
        """The entries of an object within it."""
        inner = copy.copy(self)
        inner.entries = self.entries[key]
        return inner

    def of_layer(self, index: int, *keys: str) -> list[int]:
        """These counts, as `per_layer_config` changes them. It may change no others."""
        by_layer = {int(n): own for n, own in (self.entries.get("per_layer_config") or {}).items()}
        own = by_layer.get(index, {})
        if others := sorted(own.keys() - set(keys)):
            raise StartupError(f"config.json: {others[0]} in per_layer_config is not implemented")
        _check_heads(entries := self.entries | own)
        return [_count(entries, key) for key in keys]

    def refuse_others(self, implemented: Options) -> None:
        _refuse_others(self.entries, implemented)

    def sizes(self) -> Options:
        """The fields of `ModelSpec` that every family spells alike."""
        return {name: self.entries[key] for name, key in _SIZES.items()} | {
            "norm_epsilon": self.positive("rms_norm_eps"),
            "tied_embeddings": bool(self.entries.get("tie_word_embeddings")),
            "windows": self._windows(),
        }

    def rope(self, layer_type: str | None = None) -> Rope:
        """The model's one RoPE, or that of a type of layer."""
        options = self.entries["rope_parameters"]
        options = options.get(layer_type) if layer_type else options
        if not isinstance(options, dict):
            raise StartupError(f"config.json: rope_parameters has nothing for {layer_type}")
        if options.get("rope_type") != "proportional":
            _refuse_others(options, self._implemented)
        return _read_rope(options, self.entries)

    def interleaved_rope(self, default: list[int]) -> Rope:
        """With M-RoPE's sections."""
        sections = self.entries["rope_parameters"].get("mrope_section", default)
        if not (isinstance(sections, list) and len(sections) == 3):
            raise StartupError("config.json: mrope_section must list 3 numbers")
        counts = (_count({"mrope_section": own}, "mrope_section", 0) for own in sections)
        return replace(self.rope(), sections=tuple(counts))

    def _windows(self) -> tuple[int | None, ...]:
        """Qwen's configs name a window even if no layer uses it."""
        entries, num_layers = self.entries, self.entries["num_hidden_layers"]
        kinds = entries.get("layer_types") or [WINDOWED] * num_layers
        for kind in kinds:
            if kind not in (WINDOWED, FULL):
                raise StartupError(f"config.json: layer_types of {brief(kind)} are not implemented")
        if WINDOWED not in kinds or entries.get("sliding_window") is None:
            return (None,) * num_layers
        if len(kinds) != num_layers:
            raise StartupError(f"config.json: layer_types must list {num_layers} layers")
        window = self.count("sliding_window")
        return tuple(window if kind == WINDOWED else None for kind in kinds)


def _check_heads(entries: Options) -> None:
    heads, kv_heads = _count(entries, "num_attention_heads"), _count(entries, "num_key_value_heads")
    if heads % kv_heads or _count(entries, "head_dim") % 2:
        raise StartupError(
            "config.json: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even"
        )


def _refuse_others(options: Options, implemented: Options) -> None:
    for key, value in implemented.items():
        if value is not ANY and options.get(key) not in (None, value):
            raise StartupError(f"config.json: {key}={brief(options[key])} is not implemented")


def _with_defaults(config_json: Options, class_name: str) -> Options:
    """transformers knows the defaults, and each way its versions have spelled RoPE's options."""
    import transformers

    options = {
        key: value
        for key, value in with_one_rope_spelling(config_json).items()
        if key != "model_type"
    }
    try:
        config_class = getattr(transformers, class_name)
        return config_class.from_dict(_with_floats(options)).to_dict()
    except Exception as error:  # Its validators raise types of their own.
        raise StartupError(f"config.json: {' '.join(str(error).split())}") from error


def _with_floats(value: Any) -> Any:
    """A copy. JSON has no infinity, so transformers 5 saves `{"__float__": "Infinity"}`."""
    if isinstance(value, dict) and value.keys() == {"__float__"}:
        return float(value["__float__"])
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    return list(map(_with_floats, value)) if isinstance(value, list) else value


def _read_rope(options: Options, config: Options) -> Rope:
    theta, kind = _positive(options, "rope_theta"), options.get("rope_type", "default")
    share = _positive(options, "partial_rotary_factor", 1)
    turning = int(config["head_dim"] * share)
    if share > 1 or turning < 2 or turning % 2:
        raise StartupError(f"config.json: partial_rotary_factor={share} leaves no whole pairs")
    match options.get("type", kind) if kind == "default" else kind:
        case "default" | "mrope":  # On text, all of M-RoPE's axes have the same position.
            if options.get("factor") not in (None, 1):
                raise StartupError("config.json: rope_scaling has a factor but names no rope_type")
            return Rope(theta, share=share)
        case "linear":
            return Rope(theta, LinearScaling(_positive(options, "factor")), share)
        case "llama3":
            scaling = Llama3Scaling(*(_positive(options, f.name) for f in fields(Llama3Scaling)))
            if scaling.low_freq_factor > scaling.high_freq_factor:
                raise StartupError("config.json: low_freq_factor exceeds high_freq_factor")
            return Rope(theta, scaling, share)
        case "yarn":
            return Rope(theta, _read_yarn(options, config["max_position_embeddings"]), share)
        case "longrope":
            length = config["max_position_embeddings"]
            return Rope(theta, _read_longrope(options, length, turning // 2), share)
        case "proportional":
            return Rope(theta, ProportionalScaling(_positive(options, "factor", 1), share))
        case other:
            raise StartupError(f"config.json: rope_scaling of type {other!r} is not implemented")


def _read_longrope(options: Options, max_positions: int, pairs: int) -> LongRopeScaling:
    def factors(key: str) -> tuple[float, ...]:
        if not isinstance(values := options.get(key), list) or len(values) != pairs:
            raise StartupError(f"config.json: {key} must list {pairs} numbers")
        return tuple(_positive({key: value}, key) for value in values)

    _refuse_others(options, {"short_mscale": None, "long_mscale": None})
    original = _count(options, "original_max_position_embeddings", least=2)
    factor = _positive(options, "factor", max_positions / original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    radius = _positive(options, "attention_factor", usual)
    return LongRopeScaling(factors("short_factor"), factors("long_factor"), original, radius)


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


def _count(options: Options, key: str, least: int = 1) -> int:
    value: Any = options.get(key)
    if not (is_integer(value) and value >= least):
        kind = "a positive integer" if least else "an integer from 0 up"
        raise StartupError(f"config.json: {key} must be {kind}, not {brief(value)}")
    return value


def _positive(options: Options, key: str, default: float | None = None) -> float:
    value = default if options.get(key) is None else options[key]
    if value is None or not (is_number(value) and 0 < value < math.inf):
        raise StartupError(f"config.json: {key} must be a positive number, not {brief(value)}")
    return float(value)
