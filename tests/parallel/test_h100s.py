"""Llama-3.1-70B's shape, compiled for four H100s without them."""

import json
import math
import re
from collections import Counter
from dataclasses import asdict, replace

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu.absent_engine import compile_step
from benchmarks.gpu.model import LLAMA_8B
from jaxserve.config import EngineConfig
from jaxserve.models.registry import read_spec
from jaxserve.runner.sizing import _GPU_RESERVE, Sizing
from jaxserve.tuning.cards import device_memory
from tests.cli.conftest import jaxserve  # noqa: F401
from tests.runner.test_gpu_step import KERNEL, MIXTURE, h100_runner

pytestmark = [pytest.mark.pallas, pytest.mark.optimised]

LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
COLLECTIVE = re.compile(
    r"= (.*?) (all-(?:reduce|gather|to-all)|reduce-scatter|collective-\w+|send|recv)(?:-start)?\("
)


@pytest.fixture(scope="module")
def limits():
    spec = replace(read_spec(LLAMA_70B), num_shards=4)
    config, memory = EngineConfig(model="m", tensor_parallel_size=4), device_memory("h100", 0.92)
    return asdict(Sizing(config, spec, jnp.dtype("bfloat16"), memory, True).limits())


@pytest.fixture(scope="module")
def runner(limits):
    return h100_runner(80, LLAMA_70B, cards=4, **limits)


@pytest.fixture(scope="module")
def prefill(runner):
    return compile_step(runner, "forward", runner.model.limits.max_num_batched_tokens)


@pytest.fixture(scope="module")
def sample(runner):
    return compile_step(runner, "sample", runner.model.limits.max_num_seqs)


def exchanges(step):
    """How often each collective runs, by its kind and the type and size of what it gives."""
    found = Counter()
    for result, kind in COLLECTIVE.findall(step.text):
        dtype, shape = re.findall(r"(\w+)\[([\d,]+)\]", result)[-1]
        found[kind, dtype, math.prod(map(int, shape.split(",")))] += 1
    return found


@pytest.mark.slow
def test_a_layer_has_two_all_reduces_and_nothing_is_gathered(prefill):
    stream = prefill.runner.model.limits.max_num_batched_tokens * 8192
    embedding = {("all-reduce", "f32", stream): 1}
    assert exchanges(prefill) == {("all-reduce", "bf16", stream): 2 * 80} | embedding
    assert f"{KERNEL}_attention" in prefill.text


@pytest.mark.slow
def test_sampling_gathers_the_logits_alone(sample):
    assert exchanges(sample) == {("all-gather", "f32", 1024 * 128256): 1}
    assert "triton_verify_scan" in sample.text


@pytest.mark.slow
def test_a_card_holds_what_the_plan_says(prefill, sample, jaxserve, tmp_path):  # noqa: F811
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    planned = json.loads(jaxserve("plan", tmp_path, "--device=h100", "-tp=4", "--json")[1])
    held = {
        name: sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(part)
        )
        for name, part in prefill.runner.executor.state._asdict().items()
    }
    said = planned["bytes"]
    assert (said["weights"], said["kv_cache"]) == (held["weights"], held["kv"])
    assert 4 * said["weights"] == pytest.approx(2 * 70_553_706_496, rel=1e-4)
    assert prefill.memory.alias_size_in_bytes >= held["kv"]
    # XLA counts the arguments on one card. Those that a program leaves unused are not among them.
    head = 2 * 128256 * 8192 / 4
    taken = said["weights"] - head + said["kv_cache"] + held["rows"] + held["activations"]
    assert prefill.memory.argument_size_in_bytes == pytest.approx(taken, rel=1e-5)
    peak = sum(held.values()) + max(step.memory.temp_size_in_bytes for step in (prefill, sample))
    assert 0.95 * sum(said.values()) < peak + _GPU_RESERVE <= sum(said.values())


def test_a_decode_with_every_feature_is_one_cuda_graph():
    runner = h100_runner(2, MIXTURE, jnp.dtype("int8"), True, 8, adapter_slots=8, adapter_rank=16)
    step = compile_step(runner, "forward", 8)
    assert step.host_launches == ["kCommandBuffer"] and sum(exchanges(step).values()) == 2 * 2 + 1
