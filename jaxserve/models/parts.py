"""A decoder is packed a part at a time: a layer, or the embedding with the head.

Each device packs its own shares. A packed leaf is theirs end to end, along its first axis.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxserve.models.decoder import Ends
from jaxserve.models.layer import Layer
from jaxserve.models.parameters import Flat
from jaxserve.models.sharding import AXIS, on_each_device, partition, unspread
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps


class Part(NamedTuple):
    prefix: str
    kind: int | None
    """The first layer that is like it, or None for the ends. A kind shares its programs."""
    shapes: Shapes


def parts_of(spec: ModelSpec) -> list[Part]:
    """The largest matrices go first, while there is most room to pack them."""
    parts, firsts = [Part("", None, spec.end_shapes())], dict[Any, int]()
    for index in range(spec.num_layers):
        kind = firsts.setdefault((spec.window_of(index), spec.experts_of(index)), index)
        parts.append(Part(f"layers.{index}.", kind, spec.layer_shapes(index)))
    return parts


def pack(spec: ModelSpec, ops: DenseOps, mesh: Mesh, kind: int | None, arrays: Flat) -> Any:
    """The part's module, from parameters that have been through `spread`."""
    create = Ends if kind is None else partial(Layer, index=kind)
    takes = {name: partition(spec, name, array.ndim) for name, array in arrays.items()}
    packer = on_each_device(
        lambda own: create(spec, ops, own.__getitem__), mesh, (takes,), jax.P(AXIS)
    )
    return packer(arrays)


def unpack(spec: ModelSpec, mesh: Mesh, shapes: Shapes, module: Ends | Layer) -> Flat:
    gives = {name: partition(spec, name, len(shape)) for name, shape in shapes.items()}
    arrays = on_each_device(lambda own: own.parameters(), mesh, (jax.P(AXIS),), gives)(module)
    return {name: unspread(spec, name, arrays[name], shapes[name]) for name in shapes}
