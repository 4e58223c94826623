import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu import model
from jaxserve import LLM
from jaxserve.config import EngineConfig
from jaxserve.models.registry import read_spec
from jaxserve.runner.footprint import activation_bytes, sampling_bytes
from jaxserve.runner.memory import DeviceMemory
from jaxserve.runner.sizing import Sizing

GIB = 2**30
BFLOAT16 = np.dtype(jnp.bfloat16)
LLAMA_8B = read_spec(model.LLAMA_8B)
BLOCK_BYTES = 16 * 128 * 1024
H100 = DeviceMemory("NVIDIA H100", False, 80 * GIB, 76 * GIB)


def limits(memory=H100, **settings):
    return Sizing(EngineConfig(model="m", **settings), LLAMA_8B, BFLOAT16, memory, True).limits()


@pytest.mark.parametrize("share", [0.5, 0.92])
def test_a_gpu_is_filled_to_the_share_asked_for(share):
    chosen = limits(gpu_memory_utilization=share)
    work = activation_bytes(LLAMA_8B, BFLOAT16, chosen.max_num_batched_tokens)
    work += sampling_bytes(LLAMA_8B.vocab_size, chosen.max_num_seqs, chosen.max_logits)
    taken = 2 * LLAMA_8B.num_parameters + work + chosen.num_blocks * BLOCK_BYTES
    assert share * H100.total - 1.1 * GIB < taken <= share * H100.total


def test_a_gpu_pool_stays_within_what_the_allocator_was_given():
    assert limits(H100._replace(free=60 * GIB)).num_blocks * BLOCK_BYTES < 45 * GIB


def test_a_cpu_pool_is_a_tenth_of_the_ram():
    ram = DeviceMemory("cpu", True, 320 * GIB, 300 * GIB)
    assert limits(ram).num_blocks * BLOCK_BYTES == 32 * GIB


def test_defaults_suit_the_device():
    devices = [H100, H100._replace(kind="NVIDIA A100"), H100._replace(is_cpu=True)]
    assert [limits(device).max_num_batched_tokens for device in devices] == [8192, 2048, 512]


def test_a_small_pool_lowers_the_window_and_says_so(caplog, tiny_folder):
    assert limits(kv_cache_memory_bytes=10 * BLOCK_BYTES + 1).max_model_len == 160
    LLM(tiny_folder, num_gpu_blocks_override=4).close()
    assert "Lowering max_model_len from 512 to the KV pool's 64" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_gpu_blocks_override": 10, "max_model_len": 161}, "holds only 160 tokens"),
        ({"max_model_len": 131073}, "131072 positions"),
        ({"gpu_memory_utilization": 0.1}, "too little memory: gpu_memory_utilization"),
        ({"kv_cache_memory_bytes": 70 * GIB}, "too little memory"),
        ({"kv_cache_memory_bytes": 100}, "one block"),
        ({"memory": H100._replace(free=8 * GIB)}, "too little memory"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "at least max_model_len"),
    ],
)
def test_what_cannot_work_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        limits(**settings)
