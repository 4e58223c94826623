"""Settles the sizes that settings leave open, from the model's shape and the device's memory."""

import logging
from typing import NamedTuple

import numpy as np

from jaxserve.config import EngineConfig, Limits
from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelSpec
from jaxserve.runner.memory import DeviceMemory

logger = logging.getLogger(__name__)

_GIB = 2**30
_CPU_POOL_SHARE = 0.1
_GPU_RESERVE = _GIB  # For cuBLAS, CUDA graphs and the allocator's gaps.
_LEAST_STEP_DRAFTS = 384


class Companion(NamedTuple):
    """What a drafter adds to the target's needs."""

    num_parameters: int = 0
    kv_values_per_token: int = 0
    taps: tuple[int, ...] = ()
    kv_lookahead: int = 0


def choose_limits(
    config: EngineConfig,
    spec: ModelSpec,
    dtype: np.dtype,
    memory: DeviceMemory,
    favours_latency: bool,
    companion: Companion = Companion(),  # noqa: B008  It is immutable.
) -> Limits:
    is_window_fixed = config.max_model_len not in (None, -1)
    window = (config.max_model_len if is_window_fixed else None) or spec.max_positions
    if window > spec.max_positions:
        raise StartupError(
            f"max_model_len is {window}, but the model has only {spec.max_positions} positions"
        )
    default_budget, default_seqs = _device_defaults(memory, favours_latency)
    if not config.enable_chunked_prefill:
        default_budget = max(default_budget, window)
    budget = config.max_num_batched_tokens or default_budget
    num_seqs = min(config.max_num_seqs or default_seqs, budget)

    max_drafts = (
        config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    )
    step_drafts = min(num_seqs * max_drafts, max(num_seqs, _LEAST_STEP_DRAFTS))

    needed = (spec.num_parameters + companion.num_parameters) * dtype.itemsize
    needed += working_bytes(spec, dtype, budget, min(num_seqs + step_drafts, budget))
    needed += 8 * budget * len(companion.taps) * spec.hidden_size
    kv_values = spec.kv_values_per_token + companion.kv_values_per_token
    block_bytes = config.block_size * kv_values * dtype.itemsize
    blocks_per_window = -(-window // config.block_size)
    num_blocks = _num_blocks(config, memory, needed, block_bytes, blocks_per_window, num_seqs)
    if (capacity := num_blocks * config.block_size) < window:
        if is_window_fixed:
            raise StartupError(
                f"max_model_len is {window}, but the KV pool holds only {capacity} tokens: "
                "lower it, or raise kv_cache_memory_bytes"
            )
        logger.warning(
            "Lowering max_model_len from %d to the KV pool's %d tokens", window, capacity
        )
        window = capacity
    if not config.enable_chunked_prefill and budget < window:
        raise StartupError(
            f"without chunked prefill, max_num_batched_tokens ({budget}) "
            f"must be at least max_model_len ({window})"
        )
    return Limits(
        max_model_len=window,
        max_num_batched_tokens=budget,
        max_num_seqs=num_seqs,
        block_size=config.block_size,
        num_blocks=num_blocks,
        max_drafts=max_drafts,
        max_step_drafts=step_drafts,
        kv_lookahead=companion.kv_lookahead,
    )


def working_bytes(spec: ModelSpec, dtype: np.dtype, budget: int, num_picks: int) -> int:
    """An upper bound on what the programs and the requests' rows take, beside weights and KV."""
    attention_width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    per_token = 16 * spec.hidden_size + 4 * dtype.itemsize * (spec.mlp_size + attention_width)
    per_pick = (11 + 24) * spec.vocab_size  # Token tables and masks, and copies of the logits.
    return budget * per_token + num_picks * per_pick


def _device_defaults(memory: DeviceMemory, favours_latency: bool) -> tuple[int, int]:
    """The token budget, and the most requests at once."""
    if memory.is_cpu:
        return 512, 128
    if memory.total >= 70 * _GIB and "A100" not in memory.kind:
        return 8192 if favours_latency else 16384, 1024
    return 2048 if favours_latency else 8192, 256


def _num_blocks(
    config: EngineConfig,
    memory: DeviceMemory,
    needed: int,
    block_bytes: int,
    blocks_per_window: int,
    num_seqs: int,
) -> int:
    if not memory.is_cpu:
        needed += _GPU_RESERVE
    spare = memory.free - needed
    if config.num_gpu_blocks_override:
        num_blocks = config.num_gpu_blocks_override
    elif config.kv_cache_memory_bytes:
        num_blocks = config.kv_cache_memory_bytes // block_bytes
        if num_blocks == 0:
            raise StartupError(f"kv_cache_memory_bytes must be at least one block: {block_bytes}")
    elif memory.is_cpu:
        modest = min(
            int(memory.total * _CPU_POOL_SHARE) // block_bytes, num_seqs * blocks_per_window
        )
        num_blocks = max(min(max(modest, blocks_per_window), spare // 2 // block_bytes), 1)
    else:
        allowed = int(memory.total * config.gpu_memory_utilization)
        if allowed < needed + block_bytes <= memory.free:
            raise StartupError(
                f"too little memory: gpu_memory_utilization allows {allowed / _GIB:.1f} GiB, "
                f"and the weights and working space alone take {needed / _GIB:.1f} GiB"
            )
        num_blocks = max(min(allowed - needed, spare) // block_bytes, 1)
    if num_blocks * block_bytes > spare:
        raise StartupError(
            f"too little memory: the weights and working space take {needed / _GIB:.1f} GiB "
            f"and the KV pool {num_blocks * block_bytes / _GIB:.1f} GiB, "
            f"but {memory.free / _GIB:.1f} GiB is free"
        )
    return num_blocks
