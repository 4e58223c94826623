"""The narrowed families at the sizes of their published checkpoints."""

from jaxserve.models.overrides import apply_overrides
from tests.narrowed_families import FULL, NARROWED, WINDOWED


def _sized(name, vocab, width, mlp, layers, heads, kv_heads, head_dim, **others):
    sizes = {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 131072,
    }
    return apply_overrides(NARROWED[name], sizes | others)


def _gemma4(name, *sizes, **others):
    kinds = ([WINDOWED] * 5 + [FULL]) * (sizes[3] // 6)
    usual = {"layer_types": kinds, "global_head_dim": 512, "sliding_window": 1024}
    return _sized(name, *sizes, **usual | others)


_DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "layer_types": None}
_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}

# Each with the count of its text half's parameters, as transformers gives it.
REAL_SHAPES = {
    "Qwen3.5-35B": (
        _sized(
            *("qwen3_5_moe", 248320, 2048, 512, 40, 16, 2, 256),
            **_DELTA,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
        34_660_610_688,
    ),
    "LFM2.5-1.2B": (
        _sized(
            *("lfm2", 65536, 2048, 12288, 16, 32, 8, 64),
            layer_types=[FULL if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)],
            block_multiple_of=256,
        ),
        1_170_340_608,
    ),
    "Nemotron-3-Nano": (
        _sized(
            *("nemotron_h", 131072, 2688, 1856, 52, 32, 2, 128),
            hybrid_override_pattern="M" * 23 + "E" * 23 + "*" * 6,
            mamba_num_heads=64,
            mamba_head_dim=64,
            n_groups=8,
            ssm_state_size=128,
            n_routed_experts=128,
            num_experts_per_tok=6,
            moe_intermediate_size=1856,
            moe_shared_expert_intermediate_size=3712,
        ),
        31_577_937_344,
    ),
    "Phi-3-mini": (
        _sized("phi3", 32064, 3072, 8192, 32, 32, 32, 96, sliding_window=2047),
        3_821_079_552,
    ),
    "SmolLM3-3B": (
        _sized("smollm3", 128256, 2048, 11008, 36, 16, 4, 128, no_rope_layers=[1, 0] * 18),
        3_075_098_624,
    ),
    "OLMo-2-1B": (_sized("olmo2", 100352, 2048, 8192, 16, 16, 16, 128), 1_484_916_736),
    "Gemma-2-9B": (
        _sized("gemma2", 256000, 3584, 14336, 42, 16, 8, 256, sliding_window=4096),
        9_241_705_984,
    ),
    "gpt-oss-20b": (
        _sized(
            *("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64),
            sliding_window=128,
            num_local_experts=32,
            num_experts_per_tok=4,
            rope_scaling={"factor": 32.0, "original_max_position_embeddings": 4096},
        ),
        20_914_757_184,
    ),
    "GLM-4.5-Air": (
        _sized(
            *("glm4_moe", 151552, 4096, 10944, 46, 96, 8, 128),
            use_qk_norm=False,
            moe_intermediate_size=1408,
            n_routed_experts=128,
            n_group=1,
            topk_group=1,
            num_experts_per_tok=8,
            n_shared_experts=1,
        ),
        106_852_245_504,
    ),
    "MiniMax-M2": (
        _sized(
            *("minimax_m2", 200064, 3072, 1536, 62, 48, 8, 128),
            rotary_dim=64,
            num_local_experts=256,
            num_experts_per_tok=8,
        ),
        228_689_748_992,
    ),
    "Gemma-4-26B": (
        _gemma4(
            *("gemma4_moe", 262144, 2816, 2112, 30, 16, 8, 256),
            num_global_key_value_heads=2,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
        ),
        25_233_141_760,
    ),
    "Gemma-4-E4B": (
        _gemma4(
            *("gemma4_e", 262144, 2560, 10240, 42, 8, 2, 256),
            sliding_window=512,
            num_kv_shared_layers=18,
            use_double_wide_mlp=False,
            hidden_size_per_layer_input=256,
            vocab_size_per_layer_input=262144,
        ),
        7_463_013_376,
    ),
}
