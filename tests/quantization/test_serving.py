"""Quantised checkpoints through the engine, against transformers on their dequantised weights."""

import json

import jax
import numpy as np
import pytest

from jaxserve import LLM
from jaxserve.errors import RequestError, StartupError
from jaxserve.runner.footprint import weight_bytes
from tests.engine.helpers import generate, greedy
from tests.engine.test_reference import prompt_logprobs
from tests.needs import slow
from tests.ops.backends import cpu_kernels
from tests.quantization.recorded import (
    FOLDER,
    NAMES,
    load,
    logprobs_of,
    save,
    with_activation_order,
)
from tests.tiny_model import write_tiny_model

SIZES = {"max_num_batched_tokens": 32, "max_num_seqs": 1, "max_model_len": 64}
EXACT = SIZES | {"dtype": "float32"}
PROMPT = {"prompt_token_ids": logprobs_of("awq")["token_ids"]}


def scores(llm):
    [output] = generate(llm, [PROMPT], greedy(max_tokens=1, prompt_logprobs=0))
    return np.array(prompt_logprobs(output))


def assert_as_recorded(llm, name):
    expected = logprobs_of(name)["logprobs"]
    # transformers rounded these two's dequantised matrices, or stacks of them, to bfloat16.
    if axes := {"nvfp4": 2, "experts": 3}.get(name):
        ids, exact = np.array([PROMPT["prompt_token_ids"]]), llm.params
        rounded = jax.tree.map(
            lambda leaf: leaf.astype("bfloat16").astype(leaf.dtype) if leaf.ndim == axes else leaf,
            exact,
        )
        np.testing.assert_allclose(llm.token_logprobs(rounded, ids)[0], expected, rtol=0, atol=1e-3)
        expected = llm.token_logprobs(exact, ids)[0]
    np.testing.assert_allclose(scores(llm), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_float32_and_the_bytes_that_plan_counts(name):
    with LLM(FOLDER / name, **EXACT) as llm:
        assert_as_recorded(llm, name)
        runner = llm._core.engine.runner
        held = sum(leaf.nbytes for leaf in runner.executor.state.weights)
    spec = runner.model.spec
    assert held < 0.45 * 4 * spec.num_parameters
    assert name == "mixed" or held == weight_bytes(spec, np.dtype(np.float32))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq", {"quantization": "awq_marlin"}),
        ("experts", {}),
        *(slow(name, {}) for name in ("nvfp4", "fp8_block", "int8", "mixed")),
        slow("gptq", {"tensor_parallel_size": 2}),
        pytest.param(
            "experts", {"attention_backend": "triton"}, marks=[pytest.mark.slow, pytest.mark.pallas]
        ),
    ],
)
def test_bfloat16_on_the_kernels(name, settings):
    cpu_kernels()
    with LLM(FOLDER / name, dtype="bfloat16", **SIZES | settings) as llm:
        assert np.median(np.abs(scores(llm) - logprobs_of(name)["logprobs"])) < 0.04


@pytest.mark.parametrize("name", ["awq", *map(slow, ("fp8_channel", "int8", "nvfp4", "experts"))])
def test_a_devices_share_may_end_within_a_group(name):
    with LLM(FOLDER / name, tensor_parallel_size=4, **EXACT) as llm:
        assert_as_recorded(llm, name)


def test_activation_order_on_two_devices_is_saved_as_the_floats_that_it_stands_for(tmp_path):
    with LLM(with_activation_order(tmp_path / "gptq"), tensor_parallel_size=2, **EXACT) as llm:
        expected = scores(llm)
        llm.save_checkpoint(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    with LLM(tmp_path / "saved", **EXACT) as llm:
        np.testing.assert_allclose(scores(llm), expected, rtol=0, atol=1e-4)


def test_params_are_dequantised_and_can_not_be_replaced():
    with LLM(FOLDER / "mixed", **EXACT) as llm:
        found = llm.token_logprobs(llm.params, np.array([PROMPT["prompt_token_ids"]]))[0]
        np.testing.assert_allclose(found, logprobs_of("mixed")["logprobs"], rtol=0, atol=1e-3)
        for call in (lambda: llm.update_weights(llm.params), lambda: llm.sleep(2)):
            with pytest.raises(RequestError, match="quantised checkpoint"):
                call()
        llm.sleep(1)
        llm.wake_up()
        np.testing.assert_allclose(scores(llm), found, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_quantised_drafter_and_an_adapter():
    drafter = {"method": "draft_model", "model": str(FOLDER / "awq"), "adaptive": False}
    settings = {"speculative_config": drafter | {"num_speculative_tokens": 2}, "enable_lora": True}
    params = greedy(max_tokens=12, ignore_eos=True)
    with LLM(FOLDER / "nvfp4", **EXACT | settings) as llm:
        [output] = generate(llm, [PROMPT], params)
        ids = np.array([[*PROMPT["prompt_token_ids"], *output.outputs[0].token_ids]])
        with LLM(FOLDER / "nvfp4", **EXACT) as plain:
            [expected] = generate(plain, [PROMPT], params)
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids

        rng, merged = np.random.default_rng(0), llm.params
        a, b = (rng.normal(0, 0.2, shape).astype(np.float32) for shape in ((2, 96), (64, 2)))
        stem = "base_model.model.model.layers.1.mlp.down_proj.lora_"
        adapter = llm.update_adapter("one", {stem + "A.weight": a, stem + "B.weight": b})
        merged["layers"][1]["down"] += b @ a
        scoring = greedy(max_tokens=1, prompt_logprobs=0)
        [adapted] = generate(llm, [ids[0].tolist()], scoring, lora_request=adapter)
        expected = llm.token_logprobs(merged, ids)[0]
        np.testing.assert_allclose(prompt_logprobs(adapted), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("setting", "most"), [("fp8", 0.04), slow("int4", 0.12)])
def test_floats_are_rounded_as_they_load_and_as_they_are_replaced(tmp_path, setting, most):
    with LLM(folder := write_tiny_model(tmp_path, tokenizer=False), **EXACT) as llm:
        floats = llm.params
    with LLM(folder, quantization=setting, **SIZES) as llm:
        rounded, before = llm.params, scores(llm)
        llm.update_weights(jax.tree.map(lambda leaf: leaf * 0, floats))
        assert np.ptp(scores(llm)) < 1e-6
        llm.update_weights(floats)
        np.testing.assert_array_equal(scores(llm), before)
    ours, theirs = (np.float32(own["layers"][0]["up"]) for own in (rounded, floats))
    assert most / 4 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < most


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "int8"}, "int8, but the checkpoint is quantised as compressed-tensors"),
        ({"load_format": "dummy"}, "makes only floats"),
        ({"quantization": "awq", "hf_overrides": {"quantization_config": None}}, "not quantised"),
    ],
)
def test_settings_that_do_not_suit_the_checkpoint_are_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(FOLDER / "int4", **settings)


def test_stored_scales_bring_kv_into_the_range_of_fp8(tmp_path):
    config, tensors = load(FOLDER / "int4")
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    stem = "model.layers.1.self_attn."
    for matrix, power in {"q": 14, "k": -14, "v": 12, "o": -12}.items():
        scales = tensors[name := f"{stem}{matrix}_proj.weight_scale"]
        tensors[name] = (np.float32(scales) * 2.0**power).astype(scales.dtype)
    # As compressed-tensors names one, and as ModelOpt does.
    tensors[stem + "k_scale"] = np.array([0.7 * 2**-14], np.float32)
    tensors[stem + "v_proj.v_scale"] = np.array(2**12, np.float32)
    settings = EXACT | {"kv_cache_dtype": "fp8"}
    with LLM(FOLDER / "int4", **settings) as llm:
        expected = scores(llm)
    with LLM(save(tmp_path, config, tensors), **settings) as llm:
        assert llm.params["layers"][1]["kv_scales"].tolist() == [2**-14, 2**12]
        np.testing.assert_allclose(scores(llm), expected, atol=1e-4)
        llm.save_checkpoint(tmp_path / "floats")
    with LLM(tmp_path / "floats", **settings) as llm:
        assert np.abs(scores(llm) - expected).max() > 0.1
