"""What programs know at compile time about a model and its engine."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxserve.cache.layer_groups import group_size
from jaxserve.config import Limits
from jaxserve.layers.decoder import Decoder
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend
from jaxserve.ops.interface import LayerKV, PageShape


@dataclass(frozen=True)
class Model:
    """The decoder is flattened once, since walking its modules at each launch is slow."""

    spec: ModelSpec
    backend: Backend
    limits: Limits
    structure: Any
    aux_layers: tuple[int, ...] = ()
    """The layers whose inputs a drafter reads."""
    num_groups: int = 1
    """Of layers. A drafter has one, which uses the block table of the target's first."""

    def decoder(self, weights: list[Array]) -> Decoder:
        return jax.tree.unflatten(self.structure, weights)

    def allocate_kv(self) -> list[LayerKV]:
        """One device's."""
        own, limits, backend = self.spec.device_kv, self.limits, self.backend
        page = PageShape(limits.block_size, own.kv_heads, own.head_dim)
        return [
            backend.attention.allocate(limits.num_blocks, page, backend.kv_dtype or backend.dtype)
            for _ in range(group_size(self.spec.caches, self.num_groups))
        ]
