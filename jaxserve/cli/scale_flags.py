"""The flags of `jaxserve serve` that reach beyond one process."""

import re
from dataclasses import dataclass
from typing import Annotated

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.runner.hosts import Hosts
from jaxserve.utils.flags import Flag, count

_REPLICAS = Flag("Engines behind the endpoint.", short="-dp", least=1)
_PORT = Flag("Where the hosts meet.", least=1, most=65535)
_HOST = re.compile(r"[\w.-]+|([0-9a-fA-F]*:){2,}[0-9a-fA-F.]*(%[\w.-]+)?")  # The second is IPv6.


@dataclass(frozen=True, kw_only=True)
class ScaleFlags:
    nnodes: Annotated[int, count("Hosts that one engine's devices are on.")] = 1
    node_rank: Annotated[int, count("This host's number. 0 serves.", least=0)] = 0
    master_addr: Annotated[str, Flag("Rank 0's address.", "HOST")] = "127.0.0.1"
    master_port: Annotated[int, _PORT] = 29501
    data_parallel_size: Annotated[int, _REPLICAS] = 1
    ray_address: Annotated[str | None, Flag("Default: a local Ray.", "HOST:PORT")] = None

    @property
    def uses_ray(self) -> bool:
        return self.data_parallel_size > 1 or self.ray_address is not None

    def hosts(self, engine: EngineConfig) -> Hosts | None:
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank must be below --nnodes, which is {self.nnodes}")
        if not _HOST.fullmatch(self.master_addr):  # A follower would try it for minutes.
            raise StartupError(
                f"--master-addr takes a name or an IP address with no port or brackets, "
                f"not {self.master_addr!r}"
            )
        if self.nnodes == 1:
            return None
        if self.uses_ray:
            raise StartupError("a replica can't span hosts: drop --nnodes, or the flags for Ray")
        if (size := engine.tensor_parallel_size) % self.nnodes:
            raise StartupError(
                f"--tensor-parallel-size counts the devices of all hosts, so it must be a "
                f"multiple of --nnodes ({self.nnodes}), not {size}"
            )
        return Hosts(
            count=self.nnodes, rank=self.node_rank, address=self.master_addr, port=self.master_port
        )
