import copy
import math

import pytest

from jaxserve.errors import StartupError
from jaxserve.layers.rope import Llama3Scaling, Rope
from jaxserve.models.registry import read_spec
from tests.narrowed_families import CONFIGS
from tests.real_shapes import REAL_SHAPES
from tests.reference import CONFIGS_FROM_TRANSFORMERS_5
from tests.tiny_families import FAMILIES, GEMMA3, QWEN3_MOE, YARN
from tests.tiny_model import CONFIG

SCALING = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA3 = SCALING | {"rope_type": "llama3"}
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}


@pytest.mark.parametrize("name", REAL_SHAPES)
def test_parameters_are_counted_as_transformers_counts_them(name):
    config, count = REAL_SHAPES[name]
    assert read_spec(config).num_parameters == count


def test_sizes_of_a_known_model():
    spec = read_spec(LLAMA_8B)
    assert spec.num_parameters == 8_030_261_248
    assert spec.kv_values_per_token * 2 == 128 * 1024
    assert (spec.head_dim, spec.max_positions, spec.norm_epsilon) == (128, 131072, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3, "torch_dtype": "bfloat16"},
        {"rope_theta": 500000, "rope_scaling": SCALING | {"type": "llama3"}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "dtype": "bfloat16"},
    ],
    ids=["transformers_4", "older_spelling", "transformers_5"],
)
def test_each_spelling_of_rope(options):
    config = copy.deepcopy(LLAMA_8B | options)
    assert read_spec(config).rope == Rope(5e5, Llama3Scaling(**SCALING))
    assert config == LLAMA_8B | options


@pytest.mark.parametrize(
    ("options", "theta"),
    [
        ({}, 1e4),
        ({"rope_theta": 1e5, "rope_scaling": None}, 1e5),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}, 1e5),
    ],
)
def test_unscaled_rope(options, theta):
    assert read_spec(LLAMA_8B | options).rope == Rope(theta)


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_4_and_5_describe_the_same_model(name):
    assert CONFIGS_FROM_TRANSFORMERS_5[name]["transformers_version"].startswith("5.")
    assert read_spec(CONFIGS_FROM_TRANSFORMERS_5[name]) == read_spec(CONFIGS[name])


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 512}}, 2048),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 128}}, 512),
        (FAMILIES["mistral"], 1024),
        (GEMMA3, 512),
    ],
)
def test_scaling_lengthens_a_model_unless_its_config_has_counted_it(options, length):
    assert read_spec(CONFIG | options).max_positions == length


def test_an_old_config_gets_transformers_defaults():
    spec = read_spec({"model_type": "llama", "num_key_value_heads": None, "head_dim": None})
    assert (spec.num_kv_heads, spec.head_dim, spec.tied_embeddings) == (32, 128, False)


def test_options_that_change_nothing_are_taken():
    options = {"pretraining_tp": 2, "attention_dropout": 0.1, "mlp_bias": False, "note": "mine"}
    assert read_spec(LLAMA_8B | options) == read_spec(LLAMA_8B)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"architectures": ["PhiForCausalLM"], "model_type": "phi"}, "PhiForCausalLM"),
        ({"architectures": ["JambaForCausalLM"], "model_type": "jamba"}, "JambaForCausalLM"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (GEMMA3 | {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3 | {"hidden_activation": "relu"}, "hidden_activation"),
        (GEMMA3 | {"sliding_window": 0}, "sliding_window"),
        (GEMMA3 | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        (QWEN3_MOE | {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 4096}, "sliding_window"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": -2.0}}, "factor"),
        ({"rope_scaling": SCALING}, "rope_type"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"factor": 0}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 5.0}}, "low_freq_factor"),
        ({"rope_theta": None}, "rope_theta"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"head_dim": 63}, "head_dim"),
        ({"vocab_size": "128256"}, "vocab_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(options, named):
    with pytest.raises(StartupError, match=named) as refusal:
        read_spec(copy.deepcopy(LLAMA_8B | options))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "some full_attention"),
        ("nemotron_h", {"moe_latent_size": 64}, "moe_latent_size"),
        ("nemotron_h", {"time_step_limit": [0.001, 100.0]}, "time_step_limit"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("granite", {"mlp_bias": True}, "mlp_bias"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("olmo2", {"attention_bias": True}, "attention_bias"),
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 2}, "no_rope"),
        ("phi3", {"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        ("phi3_longrope", {"partial_rotary_factor": 0.5}, "short_factor"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe", {"n_group": 2}, "n_group"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"2": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
        ("gemma4_e", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_e", {"vocab_size_per_layer_input": 500}, "vocab_size_per_layer_input"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4.*GptOssForCausalLM"),
    ],
)
def test_each_family_refuses_its_own_by_name(name, options, named):
    with pytest.raises(StartupError, match=named):
        read_spec(copy.deepcopy(CONFIGS[name] | options))
