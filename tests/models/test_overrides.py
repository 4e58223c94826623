from dataclasses import replace

import pytest

from jaxserve.errors import StartupError
from jaxserve.models.overrides import apply_overrides
from jaxserve.models.registry import read_spec
from tests.narrowed_families import CONFIGS
from tests.reference import CONFIGS_FROM_TRANSFORMERS_5
from tests.tiny_families import FAMILIES, GEMMA3
from tests.tiny_model import CONFIG

BARE = {key: value for key, value in CONFIG.items() if not key.startswith("rope_")}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}


def as_4(theta, scaling=None):
    return BARE | {"rope_theta": theta, "rope_scaling": scaling}


def as_5(theta, scaling=None):
    return BARE | {
        "rope_parameters": {"rope_type": "default", "rope_theta": theta} | (scaling or {})
    }


def overridden(config, overrides):
    return read_spec(apply_overrides(config, overrides))


@pytest.mark.parametrize("spelt", [as_4, as_5])
@pytest.mark.parametrize(
    ("before", "overrides", "after"),
    [
        ((1e6,), {"rope_scaling": YARN}, (1e6, YARN)),
        ((1e6,), {"rope_parameters": YARN}, (1e6, YARN)),
        ((1e6,), {"rope_parameters": {"rope_theta": 500}}, (500,)),
        ((1e6, YARN), {"rope_theta": 500}, (500, YARN)),
        ((1e6, YARN), {"rope_scaling": None}, (1e6,)),
        ((1e6, YARN), {"rope_scaling": {}}, (1e6,)),
        ((1e6, YARN), {"rope_scaling": {"factor": 2}}, (1e6, YARN | {"factor": 2})),
        ((1e6,), {"text_config": {"rope_theta": 500}}, (500,)),
    ],
)
def test_rope_changes_only_in_what_is_named(spelt, before, overrides, after):
    assert overridden(spelt(*before), overrides) == read_spec(as_4(*after))


def test_scaling_that_is_added_by_hand_keeps_the_theta():
    assert read_spec(as_5(1e6) | {"rope_scaling": YARN}) == read_spec(as_4(1e6, YARN))


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_override_leaves_the_rest_of_a_text_config(is_nested):
    text = CONFIG | GEMMA3
    whole = {"model_type": "gemma3", "text_config": text}
    change = {"rms_norm_eps": 0.5}
    found = overridden(whole, {"text_config": change} if is_nested else change)
    assert found == replace(read_spec(whole), norm_epsilon=0.5)
    change = {"rope_theta": 500}
    found = overridden(whole, {"text_config": change} if is_nested else change)
    assert found == read_spec(whole | {"text_config": text | change}) != read_spec(whole)


@pytest.mark.parametrize("name", ["text_config", "rope_scaling"])
def test_an_override_of_the_wrong_type_is_named(name):
    with pytest.raises(StartupError, match=f"{name} must be an object"):
        apply_overrides(CONFIG, {name: 4})


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"num_experts": 3}),
        ("gemma3", {"sliding_window_pattern": 1}),
        ("gemma3", {"num_hidden_layers": 1}),
    ],
)
def test_an_override_means_the_same_in_a_config_of_transformers_5(family, change):
    saved = CONFIGS_FROM_TRANSFORMERS_5[family]
    expected = read_spec(CONFIG | FAMILIES[family] | change)
    assert overridden(saved, change) == expected != read_spec(saved)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("glm4_moe", {"partial_rotary_factor": 0.25}),
        ("minimax_m2", {"rotary_dim": 16}),
        ("minimax_m2", {"partial_rotary_factor": 0.25}),
        ("gemma4", {"global_head_dim": 256}),
        ("gemma4", {"num_global_key_value_heads": 2}),
        ("gemma4_e", {"num_hidden_layers": 3, "num_kv_shared_layers": 0}),
        ("smollm3", {"no_rope_layer_interval": 1}),
        ("phi3_longrope", {"rope_scaling": {"original_max_position_embeddings": 32}}),
        ("phi3_longrope", {"original_max_position_embeddings": 32}),
        ("devstral", {"original_max_position_embeddings": 64}),
        ("qwen3_5", {"full_attention_interval": 2}),
        ("lfm2", {"intermediate_size": 300}),
        ("lfm2", {"tie_word_embeddings": False}),
        ("nemotron_h", {"hybrid_override_pattern": "M*"}),
    ],
)
def test_nothing_that_transformers_derived_hides_an_override(name, overrides):
    configs = CONFIGS[name], CONFIGS_FROM_TRANSFORMERS_5[name]
    as_published, as_saved = (read_spec(apply_overrides(config, overrides)) for config in configs)
    assert as_published == as_saved != read_spec(CONFIGS[name])
