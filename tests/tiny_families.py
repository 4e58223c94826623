"""A tiny model of each family. Those in `FAMILIES` vary the tiny Llama, as transformers 4 would."""


def _family(model_type: str, architecture: str, **options: object) -> dict:
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "rope_scaling": None,
    } | options


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA3 = _family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    num_hidden_layers=6,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    query_pre_attn_scalar=200,
    sliding_window=24,
    sliding_window_pattern=3,
    rope_theta=1e6,
    rope_local_base_freq=1e3,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
    tie_word_embeddings=True,
)
QWEN3_MOE = _family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    num_hidden_layers=3,
    num_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=96,
    norm_topk_prob=True,
    mlp_only_layers=[1],
)
FAMILIES = {
    "mistral": _family(
        "mistral",
        "MistralForCausalLM",
        sliding_window=24,
        rope_scaling={"type": "linear", "factor": 2.0},
    ),
    "qwen2": _family(
        "qwen2",
        "Qwen2ForCausalLM",
        use_sliding_window=True,
        sliding_window=24,
        max_window_layers=1,
        rope_scaling=YARN,
    ),
    "qwen3": _family(
        "qwen3",
        "Qwen3ForCausalLM",
        tie_word_embeddings=True,
        rope_scaling=YARN | {"beta_fast": 4, "mscale": 2, "mscale_all_dim": 1, "truncate": False},
    ),
    "qwen3_moe": QWEN3_MOE,
    "gemma3": GEMMA3,
}
