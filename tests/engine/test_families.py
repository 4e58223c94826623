"""Each family against transformers, past its window and through the paged engine."""

import json
import re
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, LoRARequest
from jaxserve.models.registry import read_spec
from jaxserve.runner.executor import Command
from jaxserve.weights import loading
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.params import as_tensors
from jaxserve.weights.tensor_files import TensorFiles
from tests.engine import helpers
from tests.engine.helpers import greedy, prompt, token_ids
from tests.engine.test_reference import assert_near_reference, generate, prompt_logprobs
from tests.narrowed_families import ADAPTED, CONFIGS, HYBRIDS, write_family, write_family_adapter
from tests.needs import slow
from tests.ops.backends import cpu_kernels
from tests.reference import FAMILY_CASES
from tests.tiny_families import GEMMA3
from tests.tiny_model import CONFIG, tiny_tensors, write_tiny_model

ONE_BUCKET = {"max_num_batched_tokens": 8, "max_num_seqs": 2}


def cases_of(name):
    return [case for key, case in FAMILY_CASES.items() if key.startswith(f"{name}/")]


@contextmanager
def preempting_once(llm):
    """When a sequence that is decoding next needs a block."""
    scheduler = llm._core.engine.scheduler
    can_grow, before = scheduler.cache.can_grow, scheduler.num_preemptions

    def refuse(sequence, end):
        is_due = sequence.is_decoding and scheduler.num_preemptions == before
        return not is_due and can_grow(sequence, end)

    with mock.patch.object(scheduler.cache, "can_grow", refuse):
        yield
    assert scheduler.num_preemptions == before + 1


def scoring_error(output, case):
    """At most positions: rounding may send a token to another expert."""
    return np.median(np.abs(np.subtract(prompt_logprobs(output), case.prompt_logprobs)))


@pytest.mark.parametrize("name", CONFIGS)
def test_float32(tmp_path, name):
    cases, folder = cases_of(name), write_family(tmp_path, name)
    with LLM(folder, dtype="float32", max_num_batched_tokens=4, max_num_seqs=2) as llm:
        cold, cached = generate(llm, cases, scores_prompt=True), generate(llm, cases)
        with preempting_once(llm):
            preempted = generate(llm, cases)
    hits = [output.num_cached_tokens for output in cached]
    assert hits == ([0, 64] if name in HYBRIDS else [16, 80])
    for output, case in zip(cold + cached + preempted, cases * 3, strict=True):
        assert_near_reference(output, case, 1e-3, same_tokens=True)


@pytest.mark.parametrize(
    ("name", "settings", "bound"),
    [
        *((name, {}, 0.04) for name in ("qwen3_moe", "gemma3", "gpt_oss", "gemma4_e")),
        *((name, {}, 0.04) for name in ("qwen3_5_moe", "nemotron_h")),
        *(slow(name, {}, 0.04) for name in ("mistral", "qwen2", "qwen3", "gemma2", "devstral")),
        *(slow(name, {}, 0.04) for name in ("granite", "smollm3", "phi3")),
        ("qwen2", {"kv_cache_dtype": "fp8"}, 0.2),
        ("gemma4", {"kv_cache_dtype": "int8_per_token_head"}, 0.06),
        ("qwen3_moe", {"quantization": "int8"}, 0.1),
    ],
)
def test_the_cpu_kernels_stay_near(tmp_path, name, settings, bound):
    cpu_kernels()
    case, folder = cases_of(name)[-1], write_family(tmp_path, name)
    with LLM(folder, **ONE_BUCKET, **settings, attention_backend="cpu") as llm:
        (output,) = generate(llm, [case], scores_prompt=True)
    assert scoring_error(output, case) < bound


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTED)
def test_on_the_cpu_kernels_an_adapter_and_drafts_and_batch_mates_change_no_bit(tmp_path, name):
    cpu_kernels()
    cases, folder = cases_of(f"{name}+lora") + cases_of(name), write_family(tmp_path, name)
    adapters = [LoRARequest("a", 1, write_family_adapter(tmp_path / "lora", name)), None, None]
    drafter = {"model": str(folder), "num_speculative_tokens": 3, "adaptive": False}
    if name in HYBRIDS:
        drafter["model"] = str(write_tiny_model(tmp_path / "drafter"))
    settings = ONE_BUCKET | {"enable_lora": True, "speculative_config": drafter}
    with LLM(folder, **settings, attention_backend="cpu") as llm:
        together = generate(llm, cases, scores_prompt=True, lora_request=adapters)
        with mock.patch.object(llm._core.engine.speculator.drafter, "has_guess", lambda _: False):
            for case, adapter, output in zip(cases, adapters, together, strict=True):
                [alone] = generate(llm, [case], scores_prompt=True, lora_request=adapter)
                assert alone.outputs[0].logprobs == output.outputs[0].logprobs
                assert scoring_error(output, case) < 0.06


@pytest.mark.parametrize("name", [own if own == "gpt_oss" else slow(own) for own in ADAPTED])
def test_everything_else_follows_from_the_declarations(tmp_path, name):
    """Split, with an adapter, drafts and offload. Then its weights go out, back in, and to disk."""
    cases, folder = cases_of(f"{name}+lora") + cases_of(name), write_family(tmp_path / "hub", name)
    adapters = [LoRARequest("a", 1, write_family_adapter(tmp_path / "lora", name)), None, None]
    tensors = load_file(folder / "model.safetensors")
    with LLM(
        folder,
        dtype="float32",
        tensor_parallel_size=4 if name == "minimax_m2" else 2,
        max_num_batched_tokens=4,
        max_num_seqs=2,
        enable_lora=True,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
        kv_offloading_size=0.05,
        max_model_len=100,
        num_gpu_blocks_override=24 if name in HYBRIDS else 16,
    ) as llm:
        params = llm.params
        llm.update_weights(jax.tree.map(lambda array: 0 * np.asarray(array), params))
        llm.update_weights(tensors)
        outputs = generate(llm, cases, scores_prompt=True, lora_request=adapters)
        helpers.generate(llm, [prompt(96, seed) for seed in range(3)], greedy(max_tokens=1))
        restored = generate(llm, cases, lora_request=adapters)
        assert llm._core.engine.scheduler.cache.host.hit_tokens
        short, long = (case.prompt_token_ids for case in cases[1:])
        padded = np.array([[-1] * 70 + short, short + [-1] * 70, long])
        scored = llm.token_logprobs(jax.device_get(params), padded, padded >= 0)
        llm.save_checkpoint(tmp_path / "saved")
    for output, case in zip(outputs + restored, cases * 2, strict=True):
        assert_near_reference(output, case, 1e-3, same_tokens=True)
    short, long = (case.prompt_logprobs for case in cases[1:])
    np.testing.assert_allclose(
        scored, [[0] * 70 + short, short + [0] * 70, long], rtol=0, atol=1e-3
    )
    saved = TensorFiles(tmp_path / "saved")
    assert saved.shapes == {key: tensor.shape for key, tensor in tensors.items()}
    for key in {re.sub(r"\d+", "", key): key for key in tensors}.values():
        np.testing.assert_array_equal(saved.read(key), tensors[key])


@pytest.mark.pallas
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_e", "smollm3", "phi3_longrope", "qwen3_next"])
def test_the_interpreted_triton_kernels_stay_near(tmp_path, name):
    case, folder = cases_of(name)[0], write_family(tmp_path, name)
    settings = {"max_num_batched_tokens": 32, "max_num_seqs": 1, "max_model_len": 32}
    with LLM(folder, attention_backend="triton", **settings) as llm:
        params = greedy(max_tokens=1, prompt_logprobs=0)
        [output] = helpers.generate(llm, [{"prompt_token_ids": case.prompt_token_ids}], params)
    assert scoring_error(output, case) < 0.05


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["gemma4_e", "qwen3_5"])
@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32")])
def test_no_program_copies_a_pool_or_a_layers_states(tmp_path, name, dtype):
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    sizes = {"num_gpu_blocks_override": 2000, "max_num_seqs": 1000, "max_num_batched_tokens": 1000}
    with LLM(write_family(tmp_path, name), dtype=dtype, speculative_config=ngram, **sizes) as llm:
        executor = llm._core.engine.runner.executor
        pools = [
            *jax.tree.leaves(executor.state.kv),
            *(own.matrices for own in executor.state.states),
        ]
        for program in {"forward", "snapshot", "resume", "absorb"} & executor.programs.keys():
            size, payload = min(executor.programs[program].idle_payloads.items())
            memory = executor.compiled(Command(program, size, payload)).memory_analysis()
            assert memory.temp_size_in_bytes < min(pool.nbytes for pool in pools) / 2, program


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_large_layer_is_loaded_in_pieces(tmp_path, monkeypatch, nothing_stored, devices):
    monkeypatch.setattr(loading, "_MOST_VALUES", 2 * 2 * 96 * 128)
    folder, sizes = write_family(tmp_path, "gpt_oss"), []
    read = Checkpoint.read

    def noting(*arguments):
        sizes.append((array := read(*arguments)).shape)
        return array

    monkeypatch.setattr(Checkpoint, "read", noting)
    with LLM(folder, dtype="float32", tensor_parallel_size=devices, **ONE_BUCKET) as llm:
        saved = as_tensors(jax.device_get(llm.params), llm._spec)
    assert (2, 96, 128) in sizes and (4, 96, 128) not in sizes
    for key, tensor in load_file(folder / "model.safetensors").items():
        np.testing.assert_array_equal(saved[key], tensor)


@pytest.mark.parametrize(("name", "least"), [("gemma3", 220), slow("mistral", 80)])
def test_windows_let_a_pool_run_a_text_that_it_could_not_hold_whole(tmp_path, name, least):
    cpu_kernels()
    folder, params = write_family(tmp_path, name), greedy(max_tokens=60, logprobs=0)
    bytes_per_token = read_spec(CONFIGS[name]).kv_values_per_token * 2
    prompts, outputs = [prompt(400), prompt(400)], []
    for tokens in (2000, least):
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
