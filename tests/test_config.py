import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", None),
        ("tokenizer", 1),
        ("dtype", "float64"),
        ("load_format", None),
        ("seed", -1),
        ("max_model_len", 0),
        ("max_model_len", -2),
        ("max_num_batched_tokens", 0),
        ("max_num_seqs", 2.5),
        ("max_num_seqs", True),
        ("max_logprobs", -2),
        ("block_size", None),
        ("block_size", "16"),
        ("gpu_memory_utilization", 0),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", math.nan),
        ("kv_cache_memory_bytes", 0),
        ("num_gpu_blocks_override", -1),
        ("long_prefill_token_threshold", -1),
        ("scheduling_policy", ["fcfs"]),
        ("enable_prefix_caching", "false"),
        ("attention_backend", "flash"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(StartupError, match=f"^{name} must be"):
        EngineConfig(**{"model": "m", name: value})


def test_a_bad_choice_lists_the_good_ones():
    with pytest.raises(StartupError, match="one of fcfs, priority, not 'fifo'"):
        EngineConfig(model="m", scheduling_policy="fifo")


def test_a_prefill_cap_needs_chunking():
    with pytest.raises(StartupError, match="needs enable_chunked_prefill"):
        EngineConfig(model="m", long_prefill_token_threshold=8, enable_chunked_prefill=False)


def test_the_ends_of_each_range_are_taken():
    EngineConfig(model="m", max_model_len=-1, max_logprobs=0, gpu_memory_utilization=1, seed=0)


def test_paths_and_numpy_integers_are_taken():
    config = EngineConfig(model=Path("m"), max_num_seqs=np.int64(3))
    assert (config.model, config.max_num_seqs) == ("m", 3)


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        EngineConfig(model="m").seed = 1


@pytest.mark.parametrize("dtype", ["half", "float16"])
def test_half_is_taken_as_auto_with_a_line_in_the_log(dtype, caplog):
    with caplog.at_level("INFO", "jaxserve"):
        assert EngineConfig(model="m", dtype=dtype).dtype == "auto"
    assert f"dtype {dtype} is taken as auto" in caplog.text
