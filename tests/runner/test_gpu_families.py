"""Each new mechanism's step at its model's real shape, compiled for an H100 without one."""

import dataclasses

import jax.numpy as jnp
import pytest

from benchmarks.gpu.absent_engine import HOPPER_KERNEL, absent_runner, compile_step
from jaxserve.config import EngineConfig
from jaxserve.models.overrides import apply_overrides
from jaxserve.models.registry import read_spec
from jaxserve.runner.footprint import activation_bytes, adapter_bytes
from tests.deviceless import require_cuda_compiler
from tests.narrowed_families import FULL, WINDOWED
from tests.real_shapes import REAL_SHAPES
from tests.runner.test_gpu_step import LIMITS, size_of

pytestmark = [pytest.mark.pallas, pytest.mark.optimised, pytest.mark.slow]

GEMMA = {"layer_types": [WINDOWED, FULL]}
SHARED = {"num_hidden_layers": 3, "layer_types": [WINDOWED, FULL, FULL], "num_kv_shared_layers": 1}


@pytest.mark.parametrize(
    ("name", "options", "kv_dtype", "adapters"),
    [
        ("Phi-3-mini", {}, None, 0),
        ("SmolLM3-3B", {}, None, 0),
        ("Gemma-2-9B", {"num_hidden_layers": 1}, None, 0),
        ("gpt-oss-20b", {"num_hidden_layers": 1}, None, 2),
        ("GLM-4.5-Air", {"num_hidden_layers": 1, "first_k_dense_replace": 0}, None, 0),
        ("MiniMax-M2", {"num_hidden_layers": 1}, None, 0),
        ("Gemma-4-26B", GEMMA, None, 0),
        ("Gemma-4-E4B", SHARED, jnp.dtype("int8"), 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_is_one_graph_on_the_kernels_with_no_copy_of_kv(name, options, kv_dtype, adapters):
    require_cuda_compiler()
    spec = read_spec(apply_overrides(REAL_SHAPES[name][0], {"num_hidden_layers": 2} | options))
    size, kinds = 2048, spec.layer_groups.choose(LIMITS.max_model_len, 16, keeps_all=False)
    sizes = {"max_num_batched_tokens": size, "max_num_seqs": 64, "num_blocks": 60001}
    limits = dataclasses.replace(
        LIMITS, kinds=kinds, adapter_slots=adapters, adapter_rank=16, **sizes
    )
    step = compile_step(runner := absent_runner(spec, limits, kv_dtype), "forward", size)

    dtype, pools = runner.model.backend.dtype, runner.executor.state.kv
    lora = EngineConfig(model="m", enable_lora=bool(adapters), max_loras=adapters or 1)
    allowed = activation_bytes(spec, dtype, size) + adapter_bytes(lora, spec, dtype, size)
    assert step.host_launches == ["kCommandBuffer"]
    assert f"{HOPPER_KERNEL}_attention" in step.text
    assert ("triton_matmul" in step.text) == spec.needs_matmul_kernel
    assert step.memory.alias_size_in_bytes >= size_of(pools)
    assert step.memory.temp_size_in_bytes <= allowed


@pytest.mark.parametrize(
    ("name", "options", "kv_dtype"),
    [
        ("Qwen3.5-35B", {"layer_types": ["linear_attention", FULL]}, None),
        ("Nemotron-3-Nano", {"hybrid_override_pattern": "M*"}, jnp.dtype("float8_e4m3fn")),
    ],
    ids=["Qwen3.5", "Nemotron"],
)
def test_a_hybrids_step_is_one_graph_and_each_program_updates_in_place(name, options, kv_dtype):
    require_cuda_compiler()
    spec = read_spec(apply_overrides(REAL_SHAPES[name][0], {"num_hidden_layers": 2} | options))
    sizes = {"max_num_batched_tokens": 256, "max_num_seqs": 4000, "num_blocks": 60001}
    limits = dataclasses.replace(
        LIMITS, max_drafts=3, max_step_drafts=9, snapshot_blocks=400, **sizes
    )
    runner = absent_runner(spec, limits, kv_dtype)
    state = runner.executor.state
    [(windows, matrices, _)], [pool] = state.states, state.kv
    for program, size in ("forward", 256), ("absorb", 256), ("snapshot", 1), ("resume", 1):
        step = compile_step(runner, program, size)
        assert program != "forward" or step.host_launches == ["kCommandBuffer"]
        assert step.memory.temp_size_in_bytes < min(map(size_of, (windows, matrices, pool.keys))), (
            program
        )
        assert ("triton_recurrence_tokens" in step.text) == (size > 1)
        assert ("triton_recurrence_chunks" in step.text) == (program == "forward")
