"""What an engine keeps on the device, as a trainer changes it. It runs on the engine's thread."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxserve.errors import EngineStoppedError
from jaxserve.runner import Runner
from jaxserve.runner.state import Part
from jaxserve.scheduler import Scheduler
from jaxserve.weights.loading import prefer_huge_pages
from jaxserve.weights.params import Flat, Params

LoadWeights = Callable[[], list[jax.Array]]

_MOVABLE: tuple[Part, ...] = "weights", "tower", "draft_weights", "draft_columns", "adapters"
_DISCARDED = "sleep(level=2) or a failed update discarded the weights: call update_weights first"
_TORN = "update_weights failed midway, and nothing is served until another one succeeds"


class SleepMode:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._executor, self._scheduler = runner, runner.executor, scheduler
        self.sleep_level: int | None = None
        self._on_host: dict[Part, Any] = {}
        self._is_discarded = False

    @property
    def is_torn(self) -> bool:
        """Whether an update failed midway, and the engine is awake with no weights."""
        return self._is_discarded and self.sleep_level is None

    def require_whole_weights(self) -> None:
        if self.is_torn:
            raise EngineStoppedError(_TORN)

    def read_weights(self, then: Callable[[Flat], Flat] = dict) -> Params:
        self.require_whole_weights()
        if self._is_discarded:
            raise RuntimeError(_DISCARDED)
        if "weights" not in self._on_host:
            return self._runner.weights.read(then)
        self._bring_back("weights")
        params = self._runner.weights.read(then)
        self._send_away("weights")
        return params

    def write_weights(self, flat: Flat) -> int:
        self._scheduler.outdate_kv()
        try:
            self._runner.weights.write(flat)
        except Exception:  # Some layers may be new, and some old.
            self._executor.release(["weights"])
            self._is_discarded = "weights" not in self._on_host
            raise
        self._on_host.pop("weights", None)
        self._is_discarded = False
        self._runner.weight_version += 1
        return self._runner.weight_version

    def write_tower(self, leaves: list[np.ndarray]) -> None:
        self._scheduler.outdate_kv()
        self._scheduler.images.forget()
        self._executor.release(["tower"])
        self._on_host["tower"] = leaves
        if not self.sleep_level:
            self._bring_back("tower")

    def sleep(self, level: int) -> None:
        """Call it when the engine is idle. Prefixes in host memory stay good."""
        self._scheduler.cache.pool.forget_hashes()
        self._scheduler.images.forget()
        self._executor.release()
        self.sleep_level = max(level, self.sleep_level or 0)
        if level == 2:
            self._discard_weights()
        for name in _MOVABLE if level else ():
            leaves = jax.tree.leaves(self._executor.state.part(name))
            if leaves and isinstance(leaves[0], jax.Array):
                self._send_away(name)

    def reload_weights(self, load: LoadWeights) -> bool:
        """Only while asleep, so that a failure ends no request. Gives False if it is awake."""
        if self.sleep_level is None:
            return False
        self._discard_weights()
        self._scheduler.outdate_kv()  # The files may have changed.
        self._executor.state = self._executor.state.with_parts({"weights": load()})
        self._is_discarded = False
        self._runner.weight_version += 1
        return True

    def wake_up(self, load: LoadWeights | None = None, only_weights: bool = False) -> None:
        """`load` is for weights that were dropped. `only_weights` leaves it asleep at level 0."""
        if self._is_discarded and load:
            self.reload_weights(load)
        if self._is_discarded and only_weights:  # The update that follows makes room for them.
            return
        if self._is_discarded:
            raise RuntimeError(_DISCARDED)
        if self.sleep_level is not None:
            for name in list(self._on_host):
                self._bring_back(name)
            self.sleep_level = 0
            if not only_weights:
                self._executor.allocate()
                self.sleep_level = None

    def close(self) -> None:
        self._on_host.clear()

    def _discard_weights(self) -> None:
        self._on_host.pop("weights", None)
        self._executor.release(["weights"])
        self._is_discarded = True

    def _send_away(self, name: Part) -> None:
        self._on_host[name] = jax.tree.map(np.array, self._executor.state.part(name))
        self._executor.release([name])

    def _bring_back(self, name: Part) -> None:
        executor = self._executor
        part = jax.device_put(self._on_host[name], executor.sharding_of(name), may_alias=False)
        executor.state = executor.state.with_parts({name: part})
        prefer_huge_pages(part)
        del self._on_host[name]
