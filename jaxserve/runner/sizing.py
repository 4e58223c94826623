"""Settles the sizes that settings leave open, from the model's shape and the device's memory."""

from bisect import bisect_right
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxserve.config import EngineConfig, Limits
from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.quantize import kv_dtype
from jaxserve.runner.buckets import scored_rows
from jaxserve.runner.footprint import (
    activation_bytes,
    adapter_bytes,
    image_bytes,
    more_logprobs_bytes,
    pool_token_bytes,
    recurrent_bytes,
    sampling_bytes,
    state_bytes,
    weight_bytes,
)
from jaxserve.runner.hooks import StepHooks
from jaxserve.runner.host_pool import STAGING_BYTES
from jaxserve.runner.memory import OUTSIDE_POOL, DeviceMemory, measure_host
from jaxserve.utils.container import usable_cores
from jaxserve.vision.spec import Vision

_GIB = 2**30
_CPU_POOL_SHARE = 0.1
_GPU_RESERVE = OUTSIDE_POOL + _GIB // 4  # The rest is for the allocator's gaps.
_LEAST_STEP_DRAFTS = 384
_CPU_STATES_SHARE, _GPU_STATES_SHARE = 0.05, 0.35  # Of what the weights leave, by default.
_SNAPSHOTS_EACH = 3
_LEAST_IMAGE_ROWS = 4096


class DrafterRequirements(NamedTuple):
    """What a drafter adds to the target's needs."""

    num_parameters: int = 0
    spec: ModelSpec | None = None
    """Of its layers, if they keep KV."""
    aux_layers: tuple[int, ...] = ()
    kv_lookahead: int = 0


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes beside the KV pool, on each device."""

    weights: int
    drafter: int
    adapters: int
    states: int
    """The running sequences' recurrent ones. Snapshots of them lie in the pool."""
    working: int


@dataclass(frozen=True)
class Sizing:
    """The engine starts from this, and `jaxserve plan` reports it."""

    config: EngineConfig
    spec: ModelSpec
    dtype: np.dtype
    memory: DeviceMemory
    favours_latency: bool
    requirements: DrafterRequirements = DrafterRequirements()  # noqa: RUF009  It is immutable.
    samples_in_xla: bool = False
    hooks: StepHooks = StepHooks()  # noqa: RUF009  It is immutable.
    vision: Vision | None = None

    @cached_property
    def without_pool(self) -> Limits:
        limits, vision = self._for_text(), self.vision
        if vision is None:
            return limits
        largest, budget = vision.num_tokens(vision.sizes[-1]), limits.max_num_batched_tokens
        if vision.attends_both_ways:  # A whole span must fit beside every decode.
            budget = max(budget, largest + limits.max_num_seqs)
        return replace(
            limits,
            max_num_batched_tokens=budget,
            image_rows=max(budget + largest, _LEAST_IMAGE_ROWS),
            has_whole_spans=vision.attends_both_ways,
            image_stages=vision.num_stages,
            has_image_positions=vision.has_positions,
        )

    def _for_text(self) -> Limits:
        config, spec, memory = self.config, self.spec, self.memory
        max_drafts = (
            config.speculative_config.num_speculative_tokens if config.speculative_config else 0
        )
        if not (state := state_bytes(spec, max_drafts)):
            return _without_pool(config, spec, memory, self.favours_latency, self.requirements)
        spare = memory.total * config.gpu_memory_utilization - weight_bytes(spec, self.dtype)
        most_seqs = (
            int(spare * (_CPU_STATES_SHARE if memory.is_cpu else _GPU_STATES_SHARE)) // state
        )
        limits = _without_pool(
            config, spec, memory, self.favours_latency, self.requirements, most_seqs
        )
        # A snapshot counts on none of the padding and scales that a backend may add to a page.
        groups, itemsize = (
            spec.layer_groups,
            (kv_dtype(config.kv_cache_dtype) or self.dtype).itemsize,
        )
        values = 2 * groups.num_pools(len(limits.groups)) * groups.kv_heads * groups.head_dim
        return replace(limits, snapshot_blocks=-(-state // (config.block_size * values * itemsize)))

    @property
    def footprint(self) -> Footprint:
        spec, dtype, requirements = self.spec, self.dtype, self.requirements
        budget = self.without_pool.max_num_batched_tokens
        working = activation_bytes(spec, dtype, budget) + self.sampling_reserve
        working += 2 * STAGING_BYTES if self.config.kv_offloading_size else 0
        working += self.hooks.device_bytes(self.without_pool, spec.hidden_size)
        aux_states = 8 * budget * len(requirements.aux_layers) * spec.hidden_size
        tower = self.vision.num_parameters * dtype.itemsize if self.vision else 0
        working += image_bytes(self.vision, spec, dtype, self.without_pool) if self.vision else 0
        return Footprint(
            weights=weight_bytes(spec, dtype) + tower,
            drafter=requirements.num_parameters * dtype.itemsize + aux_states,
            adapters=adapter_bytes(self.config, spec, dtype, budget),
            states=recurrent_bytes(spec, self.without_pool),
            working=working + (0 if self.memory.is_cpu else _GPU_RESERVE),
        )

    @property
    def sampling_reserve(self) -> int:
        # Each of these makes up to two more arrays of the logits' size.
        copiers = self.samples_in_xla, self.spec.num_shards > 1, self.requirements.spec is not None
        limits = self.without_pool
        rows = max(limits.max_logits, scored_rows(self.memory.is_cpu))
        vocab_size, num_top = self.spec.vocab_size, self.config.max_logprobs
        usual = sampling_bytes(vocab_size, limits.max_num_seqs, rows, 1 + 2 * sum(copiers))
        return usual + rows * more_logprobs_bytes(vocab_size, num_top)

    @property
    def compile_threads(self) -> int:
        """How many programs a GPU can autotune at once, before the KV pool is allocated.

        Each copies the operands of the product that it is timing, and keeps results to compare.
        """
        footprint = self.footprint
        largest = max(parameter.size for parameter in self.spec.device_parameters)
        each = 4 * largest * self.dtype.itemsize + footprint.working
        spare = self.memory.free - footprint.weights - footprint.drafter
        return min(max(spare // each, 1), usable_cores())

    @property
    def block_bytes(self) -> int:
        return self.config.block_size * self.token_bytes(len(self.without_pool.groups))

    def token_bytes(self, num_groups: int = 1) -> int:
        """A token's KV in one of that many groups of the target's layers, and in the drafter's."""
        stored, drafter = kv_dtype(self.config.kv_cache_dtype) or self.dtype, self.requirements.spec

        def in_pools(spec: ModelSpec, num_groups: int) -> int:
            each = pool_token_bytes(spec, stored, self.memory.is_cpu)
            return spec.layer_groups.num_pools(num_groups) * each

        return in_pools(self.spec, num_groups) + (in_pools(drafter, 1) if drafter else 0)

    def limits(self) -> Limits:
        config, limits, needed = self.config, self.without_pool, sum(astuple(self.footprint))
        limits = replace(
            limits,
            num_blocks=_num_blocks(config, self.memory, needed, self.block_bytes, limits),
            num_host_blocks=_num_host_blocks(config, self.block_bytes * self.spec.num_shards),
        )
        limits = replace(limits, max_model_len=_longest_that_fits(config, limits))
        budget = limits.max_num_batched_tokens
        if not config.enable_chunked_prefill and budget < limits.max_model_len:
            raise StartupError(
                f"without chunked prefill, max_num_batched_tokens ({budget}) "
                f"must be at least max_model_len ({limits.max_model_len})"
            )
        return limits


def _without_pool(
    config: EngineConfig,
    spec: ModelSpec,
    memory: DeviceMemory,
    favours_latency: bool,
    requirements: DrafterRequirements,
    most_seqs: int = 2**31,
) -> Limits:
    length = max(config.max_model_len or 0, 0) or spec.max_positions
    if length > spec.max_positions:
        raise StartupError(
            f"max_model_len is {length}, but the model has only {spec.max_positions} positions"
        )
    default_budget, default_seqs = _device_defaults(memory, favours_latency)
    if not config.enable_chunked_prefill:
        default_budget = max(default_budget, length)
    budget = config.max_num_batched_tokens or default_budget
    num_seqs = min(config.max_num_seqs or max(min(default_seqs, most_seqs), 1), budget)
    speculation = config.speculative_config
    max_drafts = speculation.num_speculative_tokens if speculation else 0
    return Limits(
        max_model_len=length,
        max_num_batched_tokens=budget,
        max_num_seqs=num_seqs,
        block_size=config.block_size,
        num_blocks=0,
        max_drafts=max_drafts,
        max_step_drafts=min(num_seqs * max_drafts, max(num_seqs, _LEAST_STEP_DRAFTS)),
        kv_lookahead=requirements.kv_lookahead,
        kinds=spec.layer_groups.choose(length, config.block_size, requirements.spec is not None),
        short_context=spec.rope.short_context,
        adapter_slots=config.max_loras if config.enable_lora else 0,
        adapter_rank=config.max_lora_rank,
    )


def _longest_that_fits(config: EngineConfig, limits: Limits) -> int:
    length = limits.max_model_len
    longest = bisect_right(range(1, length + 1), limits.num_blocks, key=limits.blocks_at_peak)
    if longest < length and (config.max_model_len == length or not longest):
        raise StartupError(
            f"max_model_len is {length}, but the KV pool holds only {longest} tokens: "
            "lower it, or raise kv_cache_memory_bytes"
        )
    return longest


def _num_host_blocks(config: EngineConfig, block_bytes: int) -> int:
    if not config.kv_offloading_size:
        return 0
    free = measure_host().free
    if not block_bytes <= config.kv_offloading_size * _GIB <= free:
        raise StartupError(
            f"kv_offloading_size must be from one block, {block_bytes / _GIB:.2g} GiB, "
            f"to the {free / _GIB:.1f} GiB that the host has free"
        )
    return int(config.kv_offloading_size * _GIB) // block_bytes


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
    limits: Limits,
) -> int:
    spare = memory.free - needed
    if config.num_gpu_blocks_override:
        num_blocks = config.num_gpu_blocks_override
    elif config.kv_cache_memory_bytes:
        num_blocks = config.kv_cache_memory_bytes // block_bytes
        if num_blocks == 0:
            raise StartupError(f"kv_cache_memory_bytes must be at least one block: {block_bytes}")
    elif memory.is_cpu:
        one = limits.blocks_at_peak(limits.max_model_len)
        cached = max(one, limits.blocks_for(limits.max_model_len))  # With what a window has left.
        cached += _SNAPSHOTS_EACH * limits.snapshot_blocks
        modest = min(
            int(memory.total * _CPU_POOL_SHARE) // block_bytes, limits.max_num_seqs * cached
        )
        num_blocks = max(min(max(modest, one), spare // 2 // block_bytes), 1)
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
