"""The families of model that the decoder runs. docs/models.md shows how to add one."""

from dataclasses import replace
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.models.config_json import read_sizes
from jaxserve.models.family import Family
from jaxserve.models.spec import ModelSpec

MTP_PREFIX = "model.mtp_layers."

LLAMA = Family(architecture="LlamaForCausalLM", config_class="LlamaConfig")
MISTRAL = Family(architecture="MistralForCausalLM", config_class="MistralConfig", has_windows=True)
QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    config_class="Qwen2Config",
    has_qkv_bias=True,
    has_windows=True,
    ignored_tensors=(MTP_PREFIX,),
)
QWEN3 = Family(
    architecture="Qwen3ForCausalLM", config_class="Qwen3Config", has_qk_norm=True, has_windows=True
)
GEMMA3 = Family(
    architecture="Gemma3ForCausalLM",
    config_class="Gemma3TextConfig",
    has_qk_norm=True,
    has_windows=True,
    has_output_norms=True,
    norm_offset=1,
    scales_embedding=True,
    activation="gelu",
    layer_tensors={
        "attention_output_norm": "post_attention_layernorm.weight",
        "mlp_norm": "pre_feedforward_layernorm.weight",
        "mlp_output_norm": "post_feedforward_layernorm.weight",
    },
)

_BY_MODEL_TYPE = {
    "llama": replace(LLAMA, ignored_tensors=(MTP_PREFIX,)),
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "mimo": replace(QWEN2, architecture="MiMoForCausalLM"),
    "qwen3": QWEN3,
    "qwen3_moe": replace(
        QWEN3, architecture="Qwen3MoeForCausalLM", config_class="Qwen3MoeConfig", has_experts=True
    ),
    "gemma3_text": GEMMA3,
    "gemma3": replace(
        GEMMA3,
        architecture="Gemma3ForConditionalGeneration",
        prefix="language_model.",
        module_prefix="model.language_model.",
        ignored_tensors=(
            *("vision_tower.", "multi_modal_projector."),
            *("model.vision_tower.", "model.multi_modal_projector."),
        ),
    ),
}
_STATE_SPACE_TYPES = (
    *("mamba", "jamba", "bamba", "zamba", "falcon_h1", "nemotron_h", "granitemoehybrid"),
    *("qwen3_next", "qwen3_5", "lfm2", "recurrent_gemma", "rwkv", "kimi_linear", "olmo_hybrid"),
)


def read_spec(config_json: dict[str, Any]) -> ModelSpec:
    """Refuses, by name, whatever the decoder would run wrongly."""
    architectures, model_type = config_json.get("architectures"), config_json.get("model_type")
    family = _BY_MODEL_TYPE.get(str(model_type))
    if family and (not architectures or architectures == [family.architecture]):
        text_config = config_json.get("text_config")
        return read_sizes(
            (text_config if isinstance(text_config, dict) else {}) | config_json, family
        )
    model = f"architectures={architectures!r} with model_type={model_type!r}"
    if any(name in str(model_type) for name in _STATE_SPACE_TYPES):
        raise StartupError(
            f"{model} has state-space or recurrent layers, which are not implemented"
        )
    served = ", ".join(family.architecture for family in _BY_MODEL_TYPE.values())
    raise StartupError(f"{model} is not implemented; these are: {served}")
