"""The model's packed weights on the device: read out, or overwritten in place, a part at a time.

A part is a layer, or the embedding with the head. Parts of one kind share their small programs.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.models.decoder import Ends
from jaxserve.models.huge_pages import prefer_huge_pages
from jaxserve.models.layer import Layer
from jaxserve.models.layout import whole
from jaxserve.models.parameters import Flat, Params
from jaxserve.runner.executor import Executor
from jaxserve.runner.model import Model


class _Part(NamedTuple):
    prefix: str
    kind: int | None
    """The first layer that is like it, or None for the ends."""
    places: list[int]
    """Of its leaves, among the decoder's."""
    structure: Any


class Weights:
    def __init__(self, executor: Executor, model: Model) -> None:
        self._executor, self._model = executor, model
        self._programs: dict[Any, Callable] = {}

    def read(self, then: Callable[[Flat], Flat] = dict) -> Params:
        """Copies, which `then` gets a part at a time."""
        leaves, parts = self._executor.state["weights"], []
        for part in self._parts:
            own = [leaves[place] for place in part.places]
            parts.append(then(self._program(self._unpack, part, own)(own)))
        return parts[0] | {"layers": parts[1:]}

    def write(self, flat: Flat) -> None:
        """Takes what `check_params` gives. Its arrays are neither donated nor kept."""
        leaves, sharding = self._executor.state["weights"], self._executor.sharding
        were_released = isinstance(leaves[0], ShapeDtypeStruct)
        for part in self._parts:
            if were_released:
                old = [jnp.zeros_like(leaves[place], device=sharding) for place in part.places]
            else:
                old = [leaves[place] for place in part.places]
            given = {name: flat[part.prefix + name] for name in self._shapes(part)}
            given = jax.tree.map(self._on_device, given)
            for place, new in zip(
                part.places, self._program(self._pack, part, old, given)(old, given), strict=True
            ):
                leaves[place] = new
        jax.block_until_ready(leaves)
        if were_released:
            prefer_huge_pages(leaves)

    def prepare(self) -> None:
        """Compile what a tree of the engine's type, or of float32 masters, will need."""
        leaves, sharding = self._executor.state["weights"], self._executor.sharding
        for part in self._parts:
            for dtype in (self._model.backend.dtype, np.float32):
                shapes = self._shapes(part).items()
                given = {n: ShapeDtypeStruct(s, dtype, sharding=sharding) for n, s in shapes}
                self._program(self._pack, part, [leaves[place] for place in part.places], given)

    def _on_device(self, leaf: Any) -> Array:
        sharding = self._executor.sharding
        is_there = isinstance(leaf, Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
        return leaf if is_there else jax.device_put(leaf, sharding)

    @cached_property
    def _parts(self) -> list[_Part]:
        spec, firsts = self._model.spec, dict[Any, int]()
        numbered = self._model.decoder(list(range(self._model.structure.num_leaves)))  # type: ignore[arg-type]
        parts = [_Part("", None, *jax.tree.flatten(numbered.ends))]
        for index, layer in enumerate(numbered.layers):
            kind = firsts.setdefault((spec.window_of(index), spec.experts_of(index)), index)
            parts.append(_Part(f"layers.{index}.", kind, *jax.tree.flatten(layer)))
        return parts

    def _shapes(self, part: _Part) -> dict[str, tuple[int, ...]]:
        spec = self._model.spec
        return spec.end_shapes() if part.kind is None else spec.layer_shapes(part.kind)

    def _program(self, function: Callable, part: _Part, leaves: list, *given: Flat) -> Callable:
        key = function.__name__, part.kind, *(leaf.dtype for leaf in jax.tree.leaves(given))
        key += (jax.tree.structure(given),)
        if key not in self._programs:
            jitted = jax.jit(
                partial(function, part),
                donate_argnums=(0,) if given else (),
                keep_unused=True,  # The old leaves lend only their memory.
                out_shardings=self._executor.sharding,
            )
            self._programs[key] = jitted.lower(leaves, *given).compile()
        return self._programs[key]

    def _pack(self, part: _Part, old: list[Array], given: Flat) -> list[Array]:
        spec, backend = self._model.spec, self._model.backend
        create = Ends if part.kind is None else partial(Layer, index=part.kind)
        module = create(spec, backend.dense, lambda name: whole(given[name]).astype(backend.dtype))
        return jax.tree.leaves(module)

    def _unpack(self, part: _Part, leaves: list[Array]) -> Flat:
        return jax.tree.unflatten(part.structure, leaves).parameters()
