"""The model's packed weights on the devices: read out, or overwritten in place, part by part."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding

from jaxserve.runner.executor import Executor
from jaxserve.runner.model import Model
from jaxserve.weights.layout import whole
from jaxserve.weights.loading import prefer_huge_pages
from jaxserve.weights.params import Flat, Params
from jaxserve.weights.parts import Part, pack, parts_of, unpack
from jaxserve.weights.sharding import canonical_partition, spread


class Weights:
    def __init__(self, executor: Executor, model: Model) -> None:
        self._executor, self._model = executor, model
        self._programs: dict[Any, Callable] = {}

    def read(self, then: Callable[[Flat], Flat] = dict) -> Params:
        """Copies, which `then` gets a part at a time."""
        leaves, read = self._executor.state.weights, []
        for part, places, structure in self._parts:
            own = [leaves[place] for place in places]
            function = partial(self._unpack, part, structure)
            read.append(then(self._program(function, part, self._shardings(part), own)(own)))
        return read[0] | {"layers": read[1:]}

    def write(self, flat: Flat) -> None:
        """Takes what `check_params` gives. Its arrays are neither donated nor kept."""
        leaves, split = self._executor.state.weights, self._executor.sharding_of("weights")
        were_released = isinstance(leaves[0], ShapeDtypeStruct)
        for part, places, _ in self._parts:
            old = [leaves[place] for place in places]
            if were_released:
                old = [jnp.zeros_like(leaf, device=split) for leaf in old]
            given = {
                name: self._reshard(flat[part.prefix + name], sharding)
                for name, sharding in self._shardings(part).items()
            }
            for place, new in zip(places, self._packer(part, old, given)(old, given), strict=True):
                leaves[place] = new
        jax.block_until_ready(leaves)
        if were_released:
            prefer_huge_pages(leaves)

    def prepare(self) -> None:
        """Compile what a tree of the engine's type, or of float32 masters, will need."""
        if self._model.spec.scheme:
            return
        leaves = self._executor.state.weights
        for part, places, _ in self._parts:
            shardings = self._shardings(part)
            for dtype in (self._model.backend.dtype, np.dtype(np.float32)):
                given = {
                    name: ShapeDtypeStruct(own.shape, own.dtype(dtype), sharding=shardings[name])
                    for name, own in part.parameters.items()
                }
                self._packer(part, [leaves[place] for place in places], given)

    def _reshard(self, given: Any, sharding: NamedSharding) -> Any:
        if isinstance(given, list):  # One array for each expert, until `whole` stacks them.
            sharding = sharding.update(spec=jax.P(*sharding.spec[1:]))

        def move(leaf: Any) -> Array:
            is_there = isinstance(leaf, Array) and leaf.sharding == sharding
            return leaf if is_there else jax.device_put(leaf, sharding)

        return jax.tree.map(move, given)

    @cached_property
    def _parts(self) -> list[tuple[Part, list[int], Any]]:
        """Each, with the places of its leaves among the decoder's, and their structure."""
        numbered = self._model.decoder(list(range(self._model.structure.num_leaves)))  # type: ignore[arg-type]
        pairs = zip(parts_of(self._model.spec), [numbered.ends, *numbered.blocks], strict=True)
        return [(part, *jax.tree.flatten(module)) for part, module in pairs]

    def _shardings(self, part: Part) -> dict[str, NamedSharding]:
        return self._shardings_by_kind[part.kind]

    @cached_property
    def _shardings_by_kind(self) -> dict[int | None, dict[str, NamedSharding]]:
        spec, mesh = self._model.spec, self._executor.mesh
        return {
            part.kind: {
                name: NamedSharding(mesh, canonical_partition(parameter, spec.num_shards))
                for name, parameter in part.parameters.items()
            }
            for part, _, _ in self._parts
        }

    def _packer(self, part: Part, old: list, given: Flat) -> Callable:
        split = self._executor.sharding_of("weights")
        return self._program(partial(self._pack, part), part, split, old, given)

    def _program(
        self, function: Callable, part: Part, gives: Any, leaves: list, *given: Flat
    ) -> Callable:
        types = (leaf.dtype for leaf in jax.tree.leaves(given))
        formats = next(structure for own, _, structure in self._parts if own is part)
        if (key := (part.kind, formats, jax.tree.structure(given), *types)) not in self._programs:
            jitted = jax.jit(
                function,
                donate_argnums=(0,) if given else (),
                keep_unused=True,  # The old leaves lend only their memory.
                out_shardings=gives,
            )
            self._programs[key] = jitted.lower(leaves, *given).compile()
        return self._programs[key]

    def _pack(self, part: Part, old: list[Array], given: Flat) -> list[Array]:
        spec, backend = self._model.spec, self._model.backend
        arrays = {
            name: spread(own, spec.num_shards, whole(given[name]).astype(own.dtype(backend.dtype)))
            for name, own in part.parameters.items()
        }
        return jax.tree.leaves(pack(spec, backend.dense, self._executor.mesh, part, arrays))

    def _unpack(self, part: Part, structure: Any, leaves: list[Array]) -> Flat:
        module = jax.tree.unflatten(structure, leaves)
        return unpack(self._model.spec, self._executor.mesh, part, module)
