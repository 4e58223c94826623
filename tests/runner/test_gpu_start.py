"""Memory and compiling at a start on a GPU, with the card and its driver pretended."""

import ctypes
import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from benchmarks.gpu.compiled import default_sizing
from jaxserve import LLM
from jaxserve.engine import startup
from jaxserve.ops import cuda_driver
from jaxserve.ops.backend import gpu_backend
from jaxserve.ops.cuda_driver import CardMemory
from jaxserve.runner import memory
from jaxserve.runner.executor import Executor
from jaxserve.runner.gpu_options import gpu_options
from jaxserve.runner.memory import OUTSIDE_POOL, DeviceMemory, allocator_share
from tests.ops.backends import cpu_kernels

GIB = 2**30

# With the signatures of cuda.h. Memory is told only within a context, and none may be left held.
DRIVER = """
#include <cstddef>
static int held, pushed;
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = 7; return ordinal > 0 ? 101 : 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = &held; return !++held; }
int cuDevicePrimaryCtxRelease_v2(int device) { held -= device == 7; return 0; }
int cuCtxPushCurrent_v2(void* context) { pushed += context == &held; return 0; }
int cuCtxPopCurrent_v2(void**) { --pushed; return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = 5ul << 30, *total = 80ul << 30;
  return held == 1 && pushed == 1 ? 0 : 201;
}
}
"""


def test_the_driver_is_asked_within_a_context_that_is_then_released(tmp_path, monkeypatch):
    cpu_kernels()  # So there is a compiler.
    library = tmp_path / "driver.so"
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, load=ctypes.CDLL: load(str(library)))
    card = CardMemory(80 * GIB, 5 * GIB)
    assert [cuda_driver.card_memory(ordinal) for ordinal in (0, 0, 1)] == [card, card, None]


@pytest.mark.parametrize(
    ("pool", "drivers_free", "free"),
    [
        (60, 19, 50 * GIB + OUTSIDE_POOL),  # The card to itself.
        (12, 1, 3 * GIB),  # Beside another process, JAX got less than its limit.
        (10, 69, 50 * GIB + OUTSIDE_POOL),  # With no preallocation, the pool can grow.
        (10, 5, 5 * GIB),
    ],
)
def test_free_memory_is_what_both_jax_and_the_driver_allow(monkeypatch, pool, drivers_free, free):
    stats = {"bytes_limit": 60 * GIB, "pool_bytes": pool * GIB, "bytes_in_use": 10 * GIB}
    card = SimpleNamespace(
        platform="gpu", device_kind="card", local_hardware_id=0, memory_stats=lambda: stats
    )
    monkeypatch.setattr(jax, "device_put", lambda value, device: jax.numpy.zeros(()).copy())
    monkeypatch.setattr(memory, "card_memory", lambda _: CardMemory(80 * GIB, drivers_free * GIB))
    assert memory.measure_device(card) == DeviceMemory("card", False, 80 * GIB, free)


@pytest.mark.parametrize(("free", "taken"), [(79, 0.94 * 80), (30, 30)])
def test_jaxs_pool_leaves_room_for_other_processes_and_for_cublas(free, taken):
    share = allocator_share(0.92, CardMemory(80 * GIB, free * GIB))
    assert share * 80 * GIB + OUTSIDE_POOL == pytest.approx(taken * GIB)


def test_a_small_card_autotunes_one_program_at_a_time(monkeypatch):
    monkeypatch.setattr("jaxserve.runner.sizing.usable_cores", lambda: 64)
    small = replace(default_sizing(), memory=DeviceMemory("L4", False, 22 * GIB, 21 * GIB))
    assert small.compile_threads == 1 < default_sizing().compile_threads < 10


def test_programs_are_compiled_before_the_pool_is_allocated(tiny_folder, monkeypatch):
    seen, compile_all = [], Executor.compile_all

    def noting(executor, **options):
        seen.append({type(leaf) for leaf in jax.tree.leaves(executor.state.kv)})
        compile_all(executor, **options)

    monkeypatch.setattr(Executor, "compile_all", noting)
    card = DeviceMemory("card", False, 8 * GIB, 8 * GIB)
    monkeypatch.setattr(startup, "measure_devices", lambda devices: card)
    with LLM(tiny_folder, max_num_batched_tokens=8, num_gpu_blocks_override=32) as llm:
        assert len(llm.generate("Hi", use_tqdm=False)) == 1
    assert seen == [{jax.ShapeDtypeStruct}]


def test_graphs_add_to_xlas_defaults_unless_the_user_chose(monkeypatch):
    def kinds(*kernels):
        chosen = gpu_options(gpu_backend(kernels)).get("xla_gpu_enable_command_buffer")
        return chosen and set(chosen.split(","))

    assert kinds("sampling") >= {"FUSION", "CUBLASLT", "CONDITIONAL", "COLLECTIVES", "WHILE"}
    assert kinds() == kinds("sampling") - {"WHILE"}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert kinds("sampling") is None
