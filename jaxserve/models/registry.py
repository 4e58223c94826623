"""Finds the family that a `config.json` names. docs/architecture.md shows how to add one."""

from typing import Any

from jaxserve.errors import StartupError
from jaxserve.models.gemma3 import Gemma3, Gemma3WithVision
from jaxserve.models.llama import Llama
from jaxserve.models.mistral import Mistral
from jaxserve.models.qwen2 import MiMo, Qwen2
from jaxserve.models.qwen3 import Qwen3, Qwen3MoE
from jaxserve.models.spec import ModelSpec

FAMILIES: list[type[ModelSpec]] = [
    Llama,
    Mistral,
    Qwen2,
    MiMo,
    Qwen3,
    Qwen3MoE,
    Gemma3,
    Gemma3WithVision,
]
_STATE_SPACE_TYPES = (
    *("mamba", "jamba", "bamba", "zamba", "falcon_h1", "nemotron_h", "granitemoehybrid"),
    *("qwen3_next", "qwen3_5", "lfm2", "recurrent_gemma", "rwkv", "kimi_linear", "olmo_hybrid"),
)


def read_spec(config_json: dict[str, Any]) -> ModelSpec:
    """Refuses, by name, whatever the decoder would run wrongly."""
    architectures, model_type = config_json.get("architectures"), config_json.get("model_type")
    for family in FAMILIES:
        if model_type == family.model_type and architectures in (None, [], [family.architecture]):
            text_config = config_json.get("text_config")
            return family.read((text_config if isinstance(text_config, dict) else {}) | config_json)
    model = f"architectures={architectures!r} with model_type={model_type!r}"
    if any(name in str(model_type) for name in _STATE_SPACE_TYPES):
        raise StartupError(
            f"{model} has state-space or recurrent layers, which are not implemented"
        )
    served = ", ".join(family.architecture for family in FAMILIES)
    raise StartupError(f"{model} is not implemented; these are: {served}")
