"""Will it fit, and for how many users? From the config alone, by the engine's own arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.engine.startup import describe_model
from jaxserve.errors import StartupError
from jaxserve.models.files import ModelFiles, weight_files
from jaxserve.models.generation_config import read_sampling_defaults
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend, check_backend_settings
from jaxserve.runner.memory import DeviceMemory
from jaxserve.runner.sizing import DrafterRequirements, Sizing
from jaxserve.speculation.drafter import Target
from jaxserve.speculation.methods import open_drafter
from jaxserve.traces.trace import Entry
from jaxserve.tuning.cards import has_bfloat16
from jaxserve.tuning.settings import Settings, changed_settings
from jaxserve.vision.registry import read_vision
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.sharding import sizes_that_work
from jaxserve.weights.tower import has_tower

Plan = dict[str, Any]

_INT8_KV: Settings = {"kv_cache_dtype": "int8_per_token_head"}
_INT8_WEIGHTS: Settings = {"quantization": "int8"}
_CHANGES = [_INT8_KV, {"kv_cache_dtype": "fp8"}, _INT8_WEIGHTS, _INT8_KV | _INT8_WEIGHTS]
_CARDS = (2, 4, 8)
_LENGTH_STEP = 256


class Planner:
    def __init__(self, config: EngineConfig, memory: DeviceMemory) -> None:
        files, config_json, self.spec = describe_model(config)
        self._vision = read_vision(config, files.folder, config_json, self.spec)
        checkpoint = _refuse_what_serve_would(config, files, self.spec)
        if checkpoint and self._vision and not has_tower(checkpoint.files, self._vision):
            self._vision = None
        self._config, self._memory, self._companion = config, memory, DrafterRequirements()
        is_float32 = config.dtype == "float32" or (
            config.dtype == "auto" and not has_bfloat16(memory)
        )
        self._dtype = np.dtype(jnp.float32 if is_float32 else jnp.bfloat16)
        if speculation := config.speculative_config:
            target = Target(
                config=replace(config, load_format="dummy"),
                speculation=speculation,
                spec=self.spec,
                files=files,
                backend_for=lambda spec: cast(
                    Backend, None
                ),  # Only a drafter that is built uses it.
            )
            self._companion = open_drafter(target).requirements

    def plan(
        self, entries: Sequence[Entry], concurrency: int | None, knows_lengths: bool = True
    ) -> Plan:
        """No limit is suggested from lengths that were only assumed."""
        knows_lengths &= all(entry.output_length is not None for entry in entries)
        lengths = _spread([entry.length for entry in entries])
        changes = [c for c in _CHANGES if self._is_open(c)]
        splits: list[Settings] = [{"tensor_parallel_size": n} for n in self._more_cards()]
        given, *others = options = [
            self._option(split | change, lengths)
            for split in ({}, *splits)
            for change in ({}, *changes)
        ]
        usable = [option for option in options if option["fits"]]
        enough = [o for o in usable if o["requests_that_fit"]["p95"] >= (concurrency or 1)]
        roomiest = sorted(usable, key=lambda option: -option["kv_cache_tokens"])
        chosen = next(iter(enough or roomiest), None)
        longest = lengths["max"] if knows_lengths else None
        return {
            "model": self._config.model,
            "device": {"name": self._memory.kind, "bytes": self._memory.total},
            "dtype": self._dtype.name,
            "parameters": self.spec.num_parameters
            + (self._vision.num_parameters if self._vision else 0),
            "input_length": _spread([entry.input_length for entry in entries]),
            "output_length": _spread([entry.most_output for entry in entries]),
            "total_length": lengths,
            **{key: value for key, value in given.items() if key != "change"},
            "concurrency": concurrency,
            "meets_concurrency": bool(enough),
            "alternatives": [o for o in others if o["change"] in changes + splits or o is chosen],
            "settings": chosen and self._settings(chosen, longest, concurrency),
        }

    def _is_open(self, change: Settings) -> bool:
        """Whether it is a change, and one that would make this checkpoint smaller."""
        scheme = self.spec.scheme
        if "quantization" in change and (scheme or self._config.quantization in ("fp8", "int4")):
            return False
        return replace(self._config, **change) != self._config

    def _option(self, change: Settings, lengths: dict[str, int]) -> Plan:
        config = replace(self._config, **change)
        cards = config.tensor_parallel_size
        spec = replace(self.spec.quantised_as(config.quantization), num_shards=cards)
        lacks_kernels = (
            self._dtype == "float32" if self._memory.is_cpu else not has_bfloat16(self._memory)
        )
        in_xla = lacks_kernels or config.attention_backend == "xla"
        sizing = Sizing(config, spec, self._dtype, self._memory, True, self._companion, in_xla)
        sizing = replace(sizing, vision=self._vision)
        option: Plan = {
            "change": change,
            "cards": cards,
            "bytes": asdict(sizing.footprint) | {"kv_cache": 0},
            "kv_bytes_per_token": sizing.token_bytes(),
            "snapshot_bytes": sizing.without_pool.snapshot_blocks * sizing.block_bytes,
            "kv_cache_tokens": 0,
            "max_num_seqs": sizing.without_pool.max_num_seqs,
            "requests_that_fit": dict.fromkeys(lengths, 0),
        }
        try:
            limits = sizing.limits()
        except StartupError as error:
            return option | {"fits": False, "problem": str(error)}
        option["bytes"]["kv_cache"] = limits.num_blocks * sizing.block_bytes
        option["kv_cache_tokens"] = limits.pool_tokens
        for name, length in lengths.items():
            if length <= limits.max_model_len:
                count = limits.num_blocks // (
                    limits.blocks_at_peak(length) + limits.snapshot_blocks
                )
                if limits.snapshot_blocks:  # Each needs a row's state too.
                    count = min(max(count, 1), limits.max_num_seqs)
                option["requests_that_fit"][name] = count
        longest, most = lengths["max"], limits.max_model_len
        problem = f"the longest request has {longest:,} tokens, and at most {most:,} fit"
        return option | {"fits": longest <= most, "problem": problem if longest > most else None}

    def _more_cards(self) -> list[int]:
        sizes = [] if self._memory.is_cpu else sizes_that_work(self.spec)
        return [cards for cards in _CARDS if cards in sizes and cards > self.spec.num_shards]

    def _settings(self, option: Plan, longest: int | None, concurrency: int | None) -> Settings:
        settings = changed_settings(self._config) | option["change"]
        if longest:
            rounded = math.ceil(longest / _LENGTH_STEP) * _LENGTH_STEP
            room = min(self.spec.max_positions, option["kv_cache_tokens"])
            settings.setdefault("max_model_len", max(min(rounded, room), longest))
        if (concurrency or 0) > option["max_num_seqs"]:
            settings["max_num_seqs"] = concurrency
        return settings


def _refuse_what_serve_would(
    config: EngineConfig, files: ModelFiles, spec: ModelSpec
) -> Checkpoint | None:
    """Weights are looked at only if they are in a folder here."""
    overrides = config.override_generation_config
    read_sampling_defaults(config.generation_config, files.folder, overrides)
    check_backend_settings(config.dtype, config.attention_backend)
    if config.load_format != "dummy" and files.commit is None and weight_files(files.folder):
        return Checkpoint(files.folder, spec)
    return None


def _spread(lengths: list[int]) -> dict[str, int]:
    p50, p95 = np.percentile(lengths, [50, 95]).round().astype(int).tolist()
    return {"p50": p50, "p95": p95, "max": max(lengths)}
