"""What programs know at compile time about a model and its engine."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxserve.config import Limits
from jaxserve.layers.decoder import Decoder
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend
from jaxserve.ops.interface import LayerKV, PageShape
from jaxserve.runner.hooks import StepHooks
from jaxserve.vision.spec import Vision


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
    hooks: StepHooks = field(default_factory=StepHooks)
    vision: Vision | None = None
    tower_structure: Any = None

    def decoder(self, weights: list[Array]) -> Decoder:
        return jax.tree.unflatten(self.structure, weights)

    @property
    def page(self) -> PageShape:
        """Of a pool."""
        groups = self.spec.layer_groups
        return PageShape(self.limits.block_size, groups.kv_heads, groups.head_dim)

    def allocate_kv(self) -> list[LayerKV]:
        """One device's."""
        backend, dtype = self.backend, self.backend.kv_dtype or self.backend.dtype
        return [
            backend.attention.allocate(self.limits.num_blocks, self.page, dtype)
            for _ in range(self.spec.layer_groups.num_pools(self.num_groups))
        ]
