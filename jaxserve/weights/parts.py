"""A decoder is packed a part at a time: a block, or the embedding with the head.

Each device packs its own shares. A packed leaf is theirs end to end, along its first axis.
"""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxserve.layers.parameter import (
    Parameter,
    Weighted,
    declared,
    load,
    named_arrays,
    weighted_layers,
)
from jaxserve.layers.residual import AXIS
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import DenseOps
from jaxserve.weights.params import Flat
from jaxserve.weights.sharding import on_each_device, partition, unspread


class Part(NamedTuple):
    prefix: str
    kind: int | None
    """The first block that is like it, or None for the ends. A kind shares its programs."""
    parameters: dict[str, Parameter]
    """By their names after the prefix."""


def parts_of(spec: ModelSpec) -> list[Part]:
    """The largest matrices go first, while there is most room to pack them."""
    parts = [Part("", None, _by_name(spec.outline.ends))]
    for index, (block, kind) in enumerate(zip(spec.outline.blocks, spec.block_kinds, strict=True)):
        parts.append(Part(f"layers.{index}.", kind, _by_name(block)))
    return parts


def pack(spec: ModelSpec, ops: DenseOps, mesh: Mesh, part: Part, arrays: Flat) -> Any:
    """The part's module, from parameters that have been through `spread`."""

    def create(own: Flat) -> nnx.Module:
        return load(new_module(spec, part), lambda parameter: own[parameter.name], spec.loader(ops))

    return on_each_device(create, mesh, (_partitions(spec, part),), jax.P(AXIS))(arrays)


def pack_layers(
    spec: ModelSpec, ops: DenseOps, mesh: Mesh, part: Part, which: slice, arrays: Flat
) -> list[Weighted]:
    """Like `pack`, for some of the module's `weighted_layers`."""

    def create(own: Flat) -> list[Weighted]:
        layers = [layer for _, layer in weighted_layers(new_module(spec, part))][which]
        return [
            load(layer, lambda parameter: own[parameter.name], spec.loader(ops)) for layer in layers
        ]

    partitions = {name: own for name, own in _partitions(spec, part).items() if name in arrays}
    return on_each_device(create, mesh, (partitions,), jax.P(AXIS))(arrays)


def new_module(spec: ModelSpec, part: Part) -> nnx.Module:
    return spec.embedding_and_head() if part.kind is None else spec.whole_block(part.kind)


def unpack(spec: ModelSpec, mesh: Mesh, part: Part, module: nnx.Module) -> Flat:
    arrays = on_each_device(named_arrays, mesh, (jax.P(AXIS),), _partitions(spec, part))(module)
    return {
        name: unspread(own, spec.num_shards, arrays[name]) for name, own in part.parameters.items()
    }


def _partitions(spec: ModelSpec, part: Part) -> dict[str, jax.P]:
    return {name: partition(own, spec.num_shards) for name, own in part.parameters.items()}


def _by_name(module: nnx.Module) -> dict[str, Parameter]:
    return {parameter.name: parameter for parameter in declared(module)}
