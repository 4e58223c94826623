"""The engine's own programs at Llama-3.1-8B's shape, compiled for an H100 without one."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu import compiled
from benchmarks.gpu.absent_engine import HOPPER_KERNEL as KERNEL
from benchmarks.gpu.absent_engine import absent_runner, compile_step
from benchmarks.gpu.feature_timing import FAMILIES
from benchmarks.gpu.model import LLAMA_8B
from benchmarks.gpu.traffic import xla_bytes
from jaxserve.cache.kinds import FullAttention, SlidingWindow
from jaxserve.config import EngineConfig, Limits
from jaxserve.models.registry import read_spec
from jaxserve.ops.formats import FLOATS, INT8
from jaxserve.ops.quantize import FP8
from jaxserve.ops.xla import XlaChoice
from jaxserve.runner.footprint import activation_bytes, adapter_bytes
from jaxserve.runner.host_pool import HostPool
from tests.deviceless import require_cuda_compiler
from tests.needs import slow

pytestmark = [pytest.mark.pallas, pytest.mark.optimised]

LIMITS = Limits(
    max_model_len=131072,
    max_num_batched_tokens=16384,
    max_num_seqs=1024,
    block_size=16,
    num_blocks=25001,
)
POOL_VALUES = LIMITS.num_blocks * LIMITS.block_size * 8 * 128  # One layer's keys, or its values.


def h100_runner(layers, config=LLAMA_8B, kv_dtype=None, int8=False, cards=1, **limits):
    require_cuda_compiler()
    spec = read_spec(config | {"num_hidden_layers": layers})
    spec = dataclasses.replace(spec, weight_format=INT8 if int8 else FLOATS, num_shards=cards)
    return absent_runner(spec, dataclasses.replace(LIMITS, **limits), kv_dtype)


@pytest.fixture(scope="module")
def decode():
    return compile_step(h100_runner(layers=4), "forward", 8)


@pytest.fixture(scope="module")
def prefill():
    return compile_step(h100_runner(layers=2), "forward", LIMITS.max_num_batched_tokens)


@pytest.fixture(scope="module")
def sample():
    runner, size = h100_runner(layers=1), LIMITS.max_num_seqs
    return compile_step(runner, "sample", size)


def pool_copies(step):
    shapes = re.findall(r"= \(?\w+\[([\d,]+)\]\S* (?:copy|transpose|convert)\(", step.text)
    return sum(math.prod(map(int, shape.split(","))) == POOL_VALUES for shape in shapes)


def size_of(tree):
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", ["decode", "prefill"])
def test_kv_is_updated_in_place(name, request):
    step = request.getfixturevalue(name)
    assert f"{KERNEL}_attention" in step.text
    assert step.memory.alias_size_in_bytes >= size_of(step.runner.executor.state.kv)
    assert pool_copies(step) == 0


def test_kv_is_copied_unless_donated():
    runner = h100_runner(layers=1)
    programs = runner.executor.programs
    forward = programs["forward"].function

    def returning_kv(size, payload, state):
        after, _ = forward(size, payload, state)
        return after._replace(kv=state.kv), after.kv

    programs["forward"] = dataclasses.replace(
        programs["forward"],
        function=returning_kv,
        reads=("weights", "adapters", "kv"),
        updates=("states", "rows", "activations"),
    )
    step = compile_step(runner, "forward", 8)
    assert step.memory.alias_size_in_bytes < size_of(runner.executor.state.kv)
    assert pool_copies(step) == 2


def test_a_decode_has_no_room_for_a_hidden_copy_of_kv(decode):
    assert decode.memory.temp_size_in_bytes < POOL_VALUES // 10


def test_the_largest_batch_fits_in_its_working_space(prefill):
    model, state = prefill.runner.model, prefill.runner.executor.state
    resident = size_of([state.rows, state.settings, state.activations])
    allowed = activation_bytes(model.spec, model.backend.dtype, LIMITS.max_num_batched_tokens)
    assert prefill.memory.temp_size_in_bytes <= allowed - resident


def test_sampling_fits_in_its_reserve(sample):
    state = sample.runner.executor.state
    needed = size_of([state.tables, state.masks]) + sample.memory.temp_size_in_bytes
    assert needed <= compiled.default_sizing().sampling_reserve <= 1.7e9


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["in XLA", "two cards", "drafts, as sampled"])
def test_other_ways_of_sampling_fit_in_their_reserves(variant):
    require_cuda_compiler()
    spec = dataclasses.replace(compiled.SPEC, num_layers=1, num_shards=1 + (variant == "two cards"))
    ngram = {"method": "ngram", "num_speculative_tokens": 4} if "drafts" in variant else None
    config = EngineConfig(model="m", speculative_config=ngram, num_gpu_blocks_override=9000)
    sizing = dataclasses.replace(
        compiled.default_sizing(), config=config, spec=spec, samples_in_xla=variant == "in XLA"
    )
    kernels = {"kernels": ()} if sizing.samples_in_xla else {}
    runner = absent_runner(spec, sizing.limits(), reports_as_sampled=bool(ngram), **kernels)
    assert compiled.sampling_need(runner) <= sizing.sampling_reserve


@pytest.mark.slow
@pytest.mark.parametrize("max_logprobs", [1000, compiled.SPEC.vocab_size])
def test_many_top_logprobs_fit_in_their_reserve(max_logprobs):
    require_cuda_compiler()
    spec = dataclasses.replace(compiled.SPEC, num_layers=1)
    config = EngineConfig(model="m", max_logprobs=max_logprobs, num_gpu_blocks_override=9000)
    sizing = dataclasses.replace(compiled.default_sizing(), config=config, spec=spec)
    runner = absent_runner(spec, sizing.limits(), max_logprobs=max_logprobs)
    assert compiled.sampling_need(runner) <= sizing.sampling_reserve


@pytest.mark.parametrize("name", ["decode", "prefill", "sample"])
def test_a_program_is_one_cuda_graph(name, request):
    assert request.getfixturevalue(name).host_launches == ["kCommandBuffer"]


def test_sampling_goes_through_the_kernels_and_has_no_loop_within_a_branch(sample):
    assert all(f"triton_{name}" in sample.text for name in ("verify_scan", "cutoff", "summary"))
    indents = re.findall(r"^( *)\d+: k(While|Conditional)", sample.thunks, re.MULTILINE)
    assert sorted(kind for _, kind in indents) == ["Conditional", "While"]
    assert len({indent for indent, _ in indents}) == 1


@pytest.mark.parametrize(("tokens", "most"), [(1, 10), slow(256, 11)])
def test_a_layer_takes_few_launches(tokens, most):
    require_cuda_compiler()
    assert 9 <= compiled.launches_per_layer(tokens) <= most


@pytest.mark.parametrize("stage", [compiled.top_p, compiled.logprobs])
def test_an_option_costs_a_few_passes_over_the_logits(stage):
    require_cuda_compiler()
    one_pass = compiled.ROWS * 128256 * 4
    assert one_pass <= compiled.extra_bytes(stage) < 0.5e9


def test_the_count_of_bytes_follows_a_loops_trips():
    require_cuda_compiler()
    logits, ones = jnp.zeros((8, 128256)), jnp.ones(8)
    found = xla_bytes(
        lambda *arguments: compiled.top_p(XlaChoice(), *arguments), logits, ones, ones
    )
    assert found > 16 * logits.nbytes


def test_a_server_compiles_few_programs_and_pads_little():
    runner = h100_runner(1, max_num_batched_tokens=8192)
    assert len(runner.executor.idle_commands(served_only=True)) == 24
    assert all(runner.token_buckets.fit(count) <= 1.5 * count for count in range(129, 8193))


GEMMA, MIXTURE = FAMILIES.values()
EIGHT_ADAPTERS = {"adapter_slots": 8, "adapter_rank": 16}
FEATURES = {
    "hybrid": (2, GEMMA | {"sliding_window_pattern": 2}, jnp.dtype("int8"), False, 256),
    "experts": (1, MIXTURE, jnp.dtype(FP8), True, LIMITS.max_num_batched_tokens),
}


@pytest.mark.parametrize("name", ["hybrid", slow("experts")])
def test_a_step_with_every_feature_is_one_graph_within_its_memory(name):
    *model, size = FEATURES[name]
    windows = {"kinds": (FullAttention(16), SlidingWindow(16, 1024))} if name == "hybrid" else {}
    step = compile_step(runner := h100_runner(*model, **EIGHT_ADAPTERS | windows), "forward", size)
    spec, dtype = runner.model.spec, runner.model.backend.dtype
    lora = EngineConfig(model="m", enable_lora=True, max_loras=8)
    allowed = activation_bytes(spec, dtype, size) + adapter_bytes(lora, spec, dtype, size)
    (pool,) = runner.executor.state.kv
    assert step.host_launches == ["kCommandBuffer"] and f"{KERNEL}_attention" in step.text
    assert step.memory.alias_size_in_bytes >= size_of(pool)
    assert step.memory.temp_size_in_bytes <= allowed
    assert name == "experts" or allowed < size_of(pool.keys)  # No room for a copy.


@pytest.mark.parametrize("program", ["save_blocks", "restore_blocks", "load_adapter"])
def test_moving_blocks_or_an_adapter_copies_no_pool(monkeypatch, program):
    monkeypatch.setattr(jax, "make_array_from_callback", lambda shape, _, read: read([slice(0)]))
    runner = h100_runner(layers=2, **EIGHT_ADAPTERS)
    HostPool(runner.executor, ("kv",), num_slots=1)
    step = compile_step(runner, program, max(runner.executor.programs[program].idle_payloads))
    assert pool_copies(step) == 0 and step.memory.temp_size_in_bytes < POOL_VALUES // 10
