"""Small configs that keep each family's mechanisms, and seeded checkpoints for them.

The tensors have the names and shapes that transformers and PEFT save, as recorded in
`tests/reference/tensors.json`, so they owe nothing to jaxserve's declarations.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tiny_families import FAMILIES
from tests.tiny_model import CONFIG, SPECIAL_TOKENS, random_tensor, write_tiny_model

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
WINDOWED, FULL = "sliding_attention", "full_attention"


def _text(model_type, architecture, **options):
    return {"model_type": model_type, "architectures": [architecture]} | SIZES | options


def _around(model_type, architecture, text, /, **vision):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision or None,
    }


def _mistral3(text):
    pixtral = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
    pixtral |= {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2, "image_size": 8}
    return _around("mistral3", "Mistral3ForConditionalGeneration", text, **pixtral)


def _gemma4(**options):
    text = _text("gemma4_text", "Gemma4ForCausalLM", **TIED) | {
        "num_hidden_layers": 3,
        "layer_types": [WINDOWED, WINDOWED, FULL],
        "sliding_window": 24,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 10.0,
        "use_bidirectional_attention": "vision",
    }
    return _around("gemma4", "Gemma4ForConditionalGeneration", text | options)


_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_QWEN_VISION |= {"out_hidden_size": 128, "patch_size": 2}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
_MROPE = {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
_PHI3 = _text("phi3", "Phi3ForCausalLM", head_dim=32, sliding_window=24)
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 32}
_QWEN35 = _DELTA | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": _MROPE
    | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25, "rope_theta": 1e7},
}

NARROWED = {
    "qwen3_5": _around(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        _text("qwen3_5_text", "", **_QWEN35, **TIED),
        **_QWEN3_VISION,
    ),
    "qwen3_5_moe": _around(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        _text("qwen3_5_moe_text", "", **_QWEN35, **_QWEN_EXPERTS),
        **_QWEN3_VISION,
    ),
    "qwen3_next": _text("qwen3_next", "Qwen3NextForCausalLM", **_DELTA, **_QWEN_EXPERTS),
    "lfm2": _text(
        "lfm2",
        "Lfm2ForCausalLM",
        num_hidden_layers=3,
        layer_types=["conv", FULL, "conv"],
        block_ff_dim=130,
        block_multiple_of=32,
        **TIED,
    ),
    "nemotron_h": _text(
        "nemotron_h",
        "NemotronHForCausalLM",
        num_hidden_layers=5,
        hybrid_override_pattern="ME*M-",
        mamba_num_heads=4,
        mamba_head_dim=32,
        n_groups=2,
        ssm_state_size=16,
        chunk_size=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=72,
        moe_shared_expert_intermediate_size=32,
        routed_scaling_factor=2.5,
    ),
    "phi3": _PHI3,
    "phi3_longrope": _PHI3
    | TIED
    | {
        "sliding_window": 4096,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 24,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + n / 8 for n in range(12)],
            "long_factor": [2.0 + n for n in range(12)],
        },
    },
    "granite": _text(
        "granite",
        "GraniteForCausalLM",
        embedding_multiplier=3,
        attention_multiplier=0.09,
        residual_multiplier=0.6,
        logits_scaling=0.5,
        **TIED,
    ),
    "smollm3": _text("smollm3", "SmolLM3ForCausalLM", no_rope_layers=[1, 0], **TIED),
    "olmo2": _text("olmo2", "Olmo2ForCausalLM"),
    "mixtral": _text("mixtral", "MixtralForCausalLM", **EXPERTS),
    "mistral3": _mistral3(_text("mistral", "", rope_theta=1e9, sliding_window=None)),
    "devstral": _mistral3(
        _text(
            "ministral3",
            "",
            rope_parameters=YARN
            | {
                "rope_theta": 1e8,
                "llama_4_scaling_beta": 0.3,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        )
    ),
    "qwen2_5_vl": _text(
        "qwen2_5_vl",
        "Qwen2_5_VLForConditionalGeneration",
        head_dim=32,
        use_sliding_window=False,
        sliding_window=8,
        rope_scaling={"type": "mrope", "mrope_section": [4, 6, 6]},
        vision_config=_QWEN_VISION,
    ),
    "qwen3_vl": _around(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        _text("qwen3_vl_text", "", rope_scaling=_MROPE),
        **_QWEN3_VISION,
    ),
    "qwen3_vl_moe": _around(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        _text(
            "qwen3_vl_moe_text",
            "",
            rope_scaling=_MROPE,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=48,
        ),
        **_QWEN3_VISION,
    ),
    "gpt_oss": _text(
        "gpt_oss",
        "GptOssForCausalLM",
        sliding_window=24,
        swiglu_limit=1.5,
        rope_scaling=YARN | {"truncate": False},
        **EXPERTS,
    ),
    "glm4_moe": _text(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        attention_bias=True,
        use_qk_norm=True,
        partial_rotary_factor=0.5,
        moe_intermediate_size=48,
        n_routed_experts=9,
        n_group=3,
        topk_group=2,
        num_experts_per_tok=3,
        n_shared_experts=2,
        routed_scaling_factor=2.5,
    ),
    "minimax_m2": _text("minimax_m2", "MiniMaxM2ForCausalLM", rotary_dim=32, **EXPERTS),
    "gemma2": _text(
        "gemma2",
        "Gemma2ForCausalLM",
        sliding_window=24,
        query_pre_attn_scalar=50,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=10.0,
        **TIED,
    ),
    "gemma4": _gemma4(attention_k_eq_v=True, num_key_value_heads=4, num_global_key_value_heads=1),
    "gemma4_moe": _gemma4(
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=48,
    ),
    "gemma4_e": _gemma4(
        num_hidden_layers=5,
        layer_types=[WINDOWED, WINDOWED, FULL, WINDOWED, FULL],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=512,
    ),
}
HYBRIDS = "qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h"
CONFIGS = {name: CONFIG | options for name, options in FAMILIES.items()} | NARROWED

ADAPTED = "phi3_longrope", "olmo2", "gpt_oss", "glm4_moe", "minimax_m2", "gemma4_moe", "gemma4_e"
ADAPTED += "qwen3_5", "qwen3_next", "lfm2", "nemotron_h"
"""Those that also have an adapter, on every product of a block that PEFT can change."""
TENSORS_FILE = Path(__file__).parent / "reference" / "tensors.json"


@cache
def recorded():
    """By family, its tensors' shapes. Under `family/lora` are its adapter's, and their config."""
    return json.loads(TENSORS_FILE.read_text())["cases"]


def write_family(folder, name, tokenizer=False):
    if name in FAMILIES or tokenizer:
        write_tiny_model(folder, tokenizer=tokenizer, **FAMILIES.get(name, {}))
    if name in FAMILIES:
        return folder
    tensors = {
        key: seeded_tensor(name, key, tuple(shape)) for key, shape in recorded()[name].items()
    }
    return _write(folder, "config.json", NARROWED[name], "model.safetensors", tensors)


def write_family_adapter(folder, name):
    config, shapes = recorded()[f"{name}/lora"]
    tensors = {key: random_tensor(key, tuple(shape), 0.6) for key, shape in shapes.items()}
    return _write(folder, "adapter_config.json", config, "adapter_model.safetensors", tensors)


def _write(folder, config_name, config, weights_name, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / config_name).write_text(json.dumps(config))
    save_file(tensors, folder / weights_name, {"format": "pt"})
    return folder


def seeded_tensor(family, name, shape):
    is_tied = NARROWED[family]["tie_word_embeddings"]
    if name.endswith("A_log"):  # From heads that forget at once to ones that hardly do.
        return np.linspace(-5, 1, shape[0], dtype=np.float32)
    if name.endswith(("bias", "sinks")):
        spread = 0.5 if "correction" in name else 8 if "sinks" in name else 2
        return spread * (random_tensor(name, (np.prod(shape),), 1) - 1).reshape(shape)
    if len(shape) == 1:
        # Gemma 4's scores aren't scaled, and some families' norms multiply by 1 + weight.
        gain = 0.25 if family.startswith("gemma4") and "q_norm" in name else 1
        is_qwens = family.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name
        return random_tensor(name, shape, gain) - (family == "gemma2" or is_qwens)
    gains = {
        "embed_tokens": 1.5 if is_tied else shape[1] ** 0.5,
        "embeddings": shape[1] ** 0.5,
        "lm_head": 3,
        "gate": 2,
    }
    gain = gains.get(name.split(".")[-2], 1.25)
    tensor = random_tensor(name, (np.prod(shape[:-1]), shape[-1]), gain).reshape(shape)
    if "lm_head" in name or (is_tied and "embed_tokens." in name):
        tensor[: len(SPECIAL_TOKENS)] /= 16
    return tensor
