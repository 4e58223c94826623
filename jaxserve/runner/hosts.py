"""The hosts of one engine. `jax.distributed` joins them, and ends them all if one goes silent."""

import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

import jax
from jax._src import distributed

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.ops.backend import Backend
from jaxserve.runner.memory import DeviceMemory
from jaxserve.utils.checks import brief
from jaxserve.version import VERSION

logger = logging.getLogger(__name__)

_JOIN_SECONDS, _PARTING_SECONDS = 600, 10


def shared_store() -> Any:
    """The runtime's key-value store. JAX's own libraries use it, but it has no public name."""
    return distributed.global_state.client


@dataclass(frozen=True, kw_only=True)
class Hosts:
    count: int
    rank: int
    address: str
    port: int

    def join(self, patience: float) -> None:
        """Call it before JAX touches a device. A silent host is borne for `patience` seconds."""
        place = f"[{self.address}]" if ":" in self.address else self.address
        place += f":{self.port}"
        logger.info("Rank %d of %d is waiting for the others at %s", self.rank, self.count, place)
        jax.distributed.initialize(
            place,
            self.count,
            self.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=place,
            initialization_timeout=_JOIN_SECONDS,
            # It runs from the last heartbeat, and those are half of it apart.
            heartbeat_timeout_seconds=round(2 * patience),
            shutdown_timeout_seconds=_PARTING_SECONDS,
        )

    def agree(
        self, config: EngineConfig, model: dict[str, Any], backend: Backend, memory: DeviceMemory
    ) -> DeviceMemory:
        """All must compile the same programs. Gives the least memory that any of them has."""
        facts = asdict(config) | {"model": model, "tokenizer": None, "jaxserve": VERSION}
        facts |= {"jax": jax.__version__, "backend": str(backend)}
        store, wait = shared_store(), 1000 * _JOIN_SECONDS
        store.key_value_set(f"jaxserve/host/{self.rank}", json.dumps([facts, memory], default=str))
        told = [store.blocking_key_value_get(f"jaxserve/host/{n}", wait) for n in range(self.count)]
        (first, *others), memories = zip(*map(json.loads, told), strict=True)
        for rank, other in enumerate(others, 1):
            if name := next((name for name in first if other.get(name) != first[name]), None):
                raise StartupError(
                    f"the hosts differ in {name}: rank 0 has {brief(first[name])}, "
                    f"and rank {rank} {brief(other.get(name))}"
                )
        return min(map(DeviceMemory._make, memories), key=lambda memory: memory.free)
