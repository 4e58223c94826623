"""Derives a command's MODEL argument and engine flags from `EngineConfig`."""

import argparse
import dataclasses
import json
import logging
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, get_args, get_origin

from jaxserve.cli.process import set_up_jax
from jaxserve.config import EngineConfig
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

_SETTINGS = [field for field in dataclasses.fields(EngineConfig) if field.name != "model"]
_SHORT = {"--quantization": ("-q",), "--tensor-parallel-size": ("-tp", "--tensor-parallel")}
_SIZE = re.compile(r"(-?\d+(?:\.\d+)?)([kmgtKMGT]?)")
_COUNTS = re.compile(r"\w+=\d{1,9}(,\w+=\d{1,9})*")  # image=4,video=1, as vLLM's recipes have it.
_UNITS = {"": 1} | {
    suffix: base**power
    for suffixes, base in (("kmgt", 1000), ("KMGT", 1024))
    for power, suffix in enumerate(suffixes, 1)
}


# vLLM's word for what a setting of jaxserve's spells otherwise.
_RESPELT = {("max_model_len", "auto"): "-1", ("dtype", "float"): "float32"}
# Values that choose among vLLM's ways to do one thing, each with why that is no choice here.
_IDLE_VALUES = {
    "attention_backend": (
        ("flash_attn", "flashinfer", "triton_attn", "flex_attention"),
        "jaxserve has its own kernels",
    ),
    "load_format": (
        ("mistral", "hf", "fastsafetensors", "instanttensor", "runai_streamer"),
        "the model's safetensors are read, in Hugging Face's layout",
    ),
}


def add_engine_flags(parser: argparse.ArgumentParser, is_model_required: bool) -> None:
    """Values stay text, and `EngineConfig` says what is wrong with one."""
    about = "Hub name, or folder of a checkpoint."
    if is_model_required:
        parser.add_argument("model", metavar="MODEL", help=about)
    else:
        parser.add_argument("model", metavar="MODEL", help=about, nargs="?")
        parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    add_setting_flags(parser.add_argument_group("engine settings"))


def add_setting_flags(
    group: argparse._ActionsContainer,
) -> list[tuple[dataclasses.Field, argparse.Action]]:
    added = []
    for field in _SETTINGS:
        name, help = "--" + field.name.replace("_", "-"), field.metadata["help"]
        if field.default is not None:
            help += f" Default: {field.default}."
        options: dict[str, Any] = {"metavar": _metavar(field.type)}
        if field.type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif _plain_type(field.type) is tuple:
            options = {"nargs": "+", "metavar": "NAME"}
        added.append((field, group.add_argument(name, *_SHORT.get(name, ()), help=help, **options)))
    return added


def read_engine_flags(given: dict[str, Any]) -> EngineConfig:
    """Also sets JAX up for those settings."""
    model = given["model"] or given.get("model_flag")
    if not model:
        raise StartupError("give a MODEL: a Hub name, or the folder of a checkpoint")
    settings: dict[str, Any] = {}
    for field in _SETTINGS:
        value = given[field.name]
        idle_values, reason = _IDLE_VALUES.get(field.name, ((), ""))
        if str(value).lower() in idle_values:
            logger.info("--%s %s has no effect: %s", field.name.replace("_", "-"), value, reason)
        elif isinstance(value, list):
            settings[field.name] = value
        elif value is not None:
            settings[field.name] = parse_setting(value, field)
    config = EngineConfig(model=model, **settings)
    set_up_jax(config)
    return config


def _metavar(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "|".join(filter(None, get_args(kind)))
    return {int: "N", float: "X", dict: "JSON", SpeculativeConfig: "JSON"}.get(
        _plain_type(kind), "TEXT"
    )


def _plain_type(kind: Any) -> Any:
    return (get_args(kind) or (kind,))[0]


def parse_setting(value: Any, field: dataclasses.Field) -> Any:
    """Text that isn't of the setting's type stays text."""
    value, kind = _RESPELT.get((field.name, value), value), _plain_type(field.type)
    if field.name == "limit_mm_per_prompt" and _COUNTS.fullmatch(value):
        return {name: int(count) for name, count in (p.split("=") for p in value.split(","))}
    if kind not in _PARSERS:
        return value
    try:
        return _PARSERS[kind](value)
    except ValueError:
        return value


def _size(text: str) -> int:
    """1k is 1000 and 1K is 1024, as in vLLM."""
    match = _SIZE.fullmatch(text.replace("_", ""))
    if not match or (size := Fraction(match[1]) * _UNITS[match[2]]).denominator != 1:
        raise ValueError(text)
    return int(size)


_PARSERS: dict[type, Callable[[str], Any]] = {int: _size, float: float, dict: json.loads}
