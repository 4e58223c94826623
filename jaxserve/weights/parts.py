"""A decoder is packed a part at a time: a block, or the embedding with the head.

Each device packs its own shares. A packed leaf is theirs end to end, along its first axis.
"""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxserve.layers.parameter import Parameter, declared, load, named_arrays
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
    firsts: dict[Any, int] = {}
    for index, block in enumerate(spec.outline.blocks):
        kind = firsts.setdefault(jax.tree.structure(block), index)
        parts.append(Part(f"layers.{index}.", kind, _by_name(block)))
    return parts


def pack(spec: ModelSpec, ops: DenseOps, mesh: Mesh, part: Part, arrays: Flat) -> Any:
    """The part's module, from parameters that have been through `spread`."""

    def create(own: Flat) -> nnx.Module:
        module = spec.embedding_and_head() if part.kind is None else spec.block(part.kind)
        return load(module, lambda parameter: own[parameter.name], spec.loader(ops))

    return on_each_device(create, mesh, (_partitions(spec, part),), jax.P(AXIS))(arrays)


def unpack(spec: ModelSpec, mesh: Mesh, part: Part, module: nnx.Module) -> Flat:
    arrays = on_each_device(named_arrays, mesh, (jax.P(AXIS),), _partitions(spec, part))(module)
    return {
        name: unspread(own, spec.num_shards, arrays[name]) for name, own in part.parameters.items()
    }


def _partitions(spec: ModelSpec, part: Part) -> dict[str, jax.P]:
    return {name: partition(own, spec.num_shards) for name, own in part.parameters.items()}


def _by_name(module: nnx.Module) -> dict[str, Parameter]:
    return {parameter.name: parameter for parameter in declared(module)}
