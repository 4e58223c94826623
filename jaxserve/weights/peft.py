"""Reads the folder that PEFT saves for a LoRA adapter."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxserve.models.files import read_json
from jaxserve.models.spec import ModelSpec
from jaxserve.utils.checks import brief, is_number
from jaxserve.weights.lora import AdapterError, Pair, pair_tensors

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_WHOLE_MATRICES = {".embed_tokens.weight": "embedding", ".lm_head.weight": "head"}

# Read here, plain from the tensors, or of no effect after training. PEFT keeps adding variants,
# so any other option that is set is refused.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *(
        "target_modules",
        "target_parameters",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
    ),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config", "eva_config", "megatron_core"),
    *("qalora_group_size", "ensure_weight_tying"),
    "fan_in_fan_out",  # PEFT itself ignores it for these layers.
}
_IMPLEMENTED_VALUES: dict[str, tuple] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA, change the base model's weights as well.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def read_peft_folder(
    folder: Path, spec: ModelSpec, base: Callable[[str], np.ndarray] | None = None
) -> dict[str, Pair]:
    """Each module's pair, scaled. `base` reads the model's "embedding" and "head"."""
    config = read_json(folder / CONFIG_FILE)
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and value not in _IMPLEMENTED_VALUES.get(key, ()):
            raise AdapterError(f"sets {key}={brief(value)}, which is not implemented")
    try:
        pairs = pair_tensors(_without_unchanged(load_file(folder / WEIGHTS_FILE), base), spec)
    except (SafetensorError, OSError, TypeError) as error:
        raise AdapterError(f"has no readable {WEIGHTS_FILE}: {error}") from error
    return {
        module: (a, b.astype("float32") * _scale(config, module, a.shape[-2]))
        for module, (a, b) in pairs.items()
    }


def _without_unchanged(
    tensors: dict[str, np.ndarray], base: Callable[[str], np.ndarray] | None
) -> dict[str, np.ndarray]:
    """PEFT may save the embedding and the head beside an adapter that left them as they were."""
    for name, tensor in list(tensors.items()):
        parameter = next((p for end, p in _WHOLE_MATRICES.items() if name.endswith(end)), None)
        if base and parameter:
            if not np.array_equal(tensor, base(parameter).astype(tensor.dtype)):
                raise AdapterError(f"holds a {name} that differs from the model's")
            del tensors[name]
    return tensors


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    if (stated := _option(config, "r", "rank_pattern", module)) != rank:
        raise AdapterError(f"has rank {rank} for {module}, and its config says {stated}")
    alpha = _option(config, "lora_alpha", "alpha_pattern", module)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _option(config: dict[str, Any], key: str, patterns_key: str, module: str) -> float:
    """The value of the first pattern that matches the end of the module's name, or else `key`'s."""
    name, value = module.removeprefix("base_model.model."), config.get(key, 8)
    try:
        patterns = (config.get(patterns_key) or {}).items()
        value = next((v for end, v in patterns if re.fullmatch(rf"(.*\.)?({end})", name)), value)
    except (re.error, AttributeError) as error:
        raise AdapterError(f"has a {patterns_key} that is no map of patterns: {error}") from error
    if not is_number(value):
        raise AdapterError(f"needs a number for {key}, not {brief(value)}")
    return value
