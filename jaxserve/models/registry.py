"""Finds the family that a `config.json` names. docs/architecture.md shows how to add one."""

from typing import Any

from jaxserve.errors import StartupError
from jaxserve.models.gemma2 import Gemma2
from jaxserve.models.gemma3 import Gemma3, Gemma3WithVision
from jaxserve.models.gemma4 import Gemma4, Gemma4WithVision
from jaxserve.models.glm4_moe import Glm4MoE
from jaxserve.models.gpt_oss import GptOss
from jaxserve.models.granite import Granite
from jaxserve.models.lfm2 import Lfm2
from jaxserve.models.llama import Llama, SmolVLM
from jaxserve.models.minimax_m2 import MiniMaxM2
from jaxserve.models.mistral import Ministral3, Ministral3WithVision, Mistral, Mistral3
from jaxserve.models.mixtral import Mixtral
from jaxserve.models.nemotron_h import NemotronH
from jaxserve.models.olmo2 import Olmo2
from jaxserve.models.phi3 import Phi3
from jaxserve.models.qwen2 import MiMo, Qwen2, Qwen25VL
from jaxserve.models.qwen3 import Qwen3, Qwen3MoE, Qwen3VL, Qwen3VLMoE
from jaxserve.models.qwen3_next import (
    Qwen3Next,
    Qwen35,
    Qwen35MoE,
    Qwen35MoEWithVision,
    Qwen35WithVision,
)
from jaxserve.models.smollm3 import SmolLM3
from jaxserve.models.spec import ModelSpec

FAMILIES: list[type[ModelSpec]] = [
    *(Llama, SmolVLM, SmolLM3, Phi3, Granite, Olmo2, GptOss, Glm4MoE, MiniMaxM2),
    *(Mistral, Mixtral, Ministral3, Mistral3, Ministral3WithVision),
    *(Qwen2, MiMo, Qwen25VL, Qwen3, Qwen3MoE, Qwen3VL, Qwen3VLMoE),
    *(Gemma2, Gemma3, Gemma3WithVision, Gemma4, Gemma4WithVision),
    *(Qwen3Next, Qwen35, Qwen35MoE, Qwen35WithVision, Qwen35MoEWithVision, Lfm2, NemotronH),
]


def read_spec(config_json: dict[str, Any]) -> ModelSpec:
    """Refuses, by name, whatever the decoder would run wrongly."""
    architectures, model_type = config_json.get("architectures"), config_json.get("model_type")
    for family in FAMILIES:
        if family.describes(config_json):
            text_config = config_json.get("text_config")
            return family.read((text_config if isinstance(text_config, dict) else {}) | config_json)
    model = f"architectures={architectures!r} with model_type={model_type!r}"
    if isinstance(text := config_json.get("text_config"), dict) and "model_type" in text:
        model += f" around {text['model_type']!r}"
    served = ", ".join(sorted({family.architecture for family in FAMILIES}))
    raise StartupError(f"{model} is not implemented; these are: {served}")
