"""Each family against transformers, past its window and through the paged engine."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve import LLM
from jaxserve.models.registry import read_spec
from jaxserve.weights.checkpoint import Checkpoint
from tests.engine import helpers
from tests.engine.helpers import greedy, prompt, token_ids
from tests.engine.test_reference import assert_near_reference, generate, prompt_logprobs
from tests.ops.backends import cpu_kernels
from tests.reference import FAMILY_CASES
from tests.tiny_families import FAMILIES, GEMMA3
from tests.tiny_model import CONFIG, tiny_tensors, write_tiny_model

ONE_BUCKET = {"max_num_batched_tokens": 8, "max_num_seqs": 2}


def cases_of(name):
    return [case for key, case in FAMILY_CASES.items() if key.startswith(f"{name}/")]


@pytest.mark.parametrize("name", FAMILIES)
def test_float32(tmp_path, name):
    cases, folder = cases_of(name), write_tiny_model(tmp_path, **FAMILIES[name])
    with LLM(folder, dtype="float32", max_num_batched_tokens=4, max_num_seqs=2) as llm:
        cold, cached = generate(llm, cases, scores_prompt=True), generate(llm, cases)
    assert [output.num_cached_tokens for output in cached] == [16, 80]
    for output, case in zip(cold + cached, cases * 2, strict=True):
        assert_near_reference(output, case, 1e-3, same_tokens=True)


@pytest.mark.parametrize(
    ("name", "settings", "bound"),
    [
        *((name, {}, 0.04) for name in FAMILIES),
        ("qwen2", {"kv_cache_dtype": "fp8"}, 0.2),
        ("qwen2", {"kv_cache_dtype": "int8_per_token_head"}, 0.06),
        ("qwen3_moe", {"quantization": "int8"}, 0.1),
    ],
)
def test_the_cpu_kernels_stay_near(tmp_path, name, settings, bound):
    """At most positions: rounding may send a token to another expert."""
    cpu_kernels()
    case, folder = cases_of(name)[-1], write_tiny_model(tmp_path, **FAMILIES[name])
    with LLM(folder, **ONE_BUCKET, **settings) as llm:
        (output,) = generate(llm, [case], scores_prompt=True)
    assert np.median(np.abs(np.subtract(prompt_logprobs(output), case.prompt_logprobs))) < bound


def test_a_hybrid_runs_a_text_that_its_pool_could_not_hold_whole(tmp_path):
    cpu_kernels()
    folder, params = write_tiny_model(tmp_path, **GEMMA3), greedy(max_tokens=60, logprobs=0)
    bytes_per_token = read_spec(CONFIG | GEMMA3).kv_values_per_token * 2
    prompts, outputs = [prompt(400), prompt(400)], []
    for tokens in (2000, 220):
        size = {"kv_cache_memory_bytes": tokens * bytes_per_token, "max_model_len": 460}
        with LLM(folder, **ONE_BUCKET, **size) as llm:
            outputs.append(helpers.generate(llm, prompts, params))
            llm._core.engine.scheduler.check()
    assert token_ids(outputs[0]) == token_ids(outputs[1])
    assert outputs[1][0].outputs == outputs[0][0].outputs


def test_the_text_half_of_a_multimodal_gemma_is_read(tmp_path):
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    config |= {"text_config": CONFIG | GEMMA3, "vision_config": {"hidden_size": 7}}
    tensors = {f"language_model.{name}": t for name, t in tiny_tensors(CONFIG | GEMMA3).items()}
    save_file(tensors | {"vision_tower.weight": np.ones(3)}, tmp_path / "model.safetensors")
    spec = read_spec(json.loads(json.dumps(config)))
    assert (spec.windows, spec.head_dim) == ((24, 24, None) * 2, 256)
    np.testing.assert_array_equal(
        Checkpoint(tmp_path, spec).read("layers.5.mlp_norm"),
        tensors["language_model.model.layers.5.pre_feedforward_layernorm.weight"],
    )
