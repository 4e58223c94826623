"""A parameter is declared once, by the layer that uses it.

A layer is made with no arrays. Loading, sharding, LoRA, `llm.params`, saving and `plan` all read
its declarations, and `load` gives it its arrays.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from flax import nnx
from jax import Array

from jaxserve.ops.formats import FLOATS, WeightFormat
from jaxserve.ops.interface import DenseOps

M = TypeVar("M", bound=nnx.Module)

OUTPUTS, INPUTS = -2, -1
"""The axes of a matrix."""


class Stack(NamedTuple):
    """Where a `state_dict` of transformers 5 keeps all of a layer's experts, in one tensor."""

    tensor: str
    place: int = 0
    parts: int = 1
    """It is at that place among so many, which lie side by side along the outputs."""


@dataclass(frozen=True)
class Parameter:
    name: str
    """Its key in `llm.params`."""
    tensor: str
    """Its name on the Hub. With `{expert}` in it, each index of its first axis is a tensor."""
    shape: tuple[int, ...]
    split: int | None = None
    """The axis that is shared out among devices, counted from the last. None for a whole copy."""
    heads: int | None = None
    """How many KV heads lie along that axis. They are repeated for more devices, and never cut."""
    takes_lora: bool = False
    may_be_quantised: bool = False
    stack: Stack | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def copies(self, num_shards: int) -> int:
        """How many devices hold each of its `heads`."""
        return max(num_shards // self.heads, 1) if self.heads else 1

    def on_device(self, num_shards: int) -> "Parameter":
        """One device's share, padding included."""
        if self.split is None:
            return self
        shape = list(self.shape)
        shape[self.split] = -(-shape[self.split] * self.copies(num_shards) // num_shards)
        return replace(self, shape=tuple(shape))

    def within(self, prefix: str) -> "Parameter":
        stack = self.stack and self.stack._replace(tensor=prefix + self.stack.tensor)
        return replace(self, name=prefix + self.name, tensor=prefix + self.tensor, stack=stack)


@dataclass(frozen=True)
class Loader:
    """How the layers of one model are to hold their arrays."""

    ops: DenseOps
    format: WeightFormat = FLOATS
    num_shards: int = 1


class Weighted(nnx.Module):
    """A layer that has parameters of its own, and no layers within it."""

    parameters: tuple[Parameter, ...]

    def load(self, arrays: list[Array], loader: Loader) -> None:
        """Takes this device's share of each of its parameters."""
        raise NotImplementedError

    def arrays(self) -> tuple[Array, ...]:
        """What it was given, as nearly as its format allows."""
        raise NotImplementedError


def weighted_layers(module: nnx.Module, prefix: str = "") -> Iterator[tuple[str, Weighted]]:
    """Each, with the prefix of its parameters' names.

    A module's `scopes` are pairs of an attribute and its prefix, with `{}` for an index in a list.
    """
    if isinstance(module, Weighted):
        yield prefix, module
        return
    scopes = dict(getattr(module, "scopes", ()))
    for attribute, child in vars(module).items():
        children = child if isinstance(child, nnx.List) else [child]
        for index, each in enumerate(children):
            if isinstance(each, nnx.Module):
                yield from weighted_layers(each, prefix + scopes.get(attribute, "").format(index))


def declared(module: nnx.Module) -> list[Parameter]:
    layers = weighted_layers(module)
    return [own.within(prefix) for prefix, layer in layers for own in layer.parameters]


def load(module: M, read: Callable[[Parameter], Array], loader: Loader) -> M:
    """Gives a new module its arrays. Each is asked for once, so it can be read on demand."""
    for prefix, layer in weighted_layers(module):
        layer.load([read(own.within(prefix)) for own in layer.parameters], loader)
    return module


def named_arrays(module: nnx.Module) -> dict[str, Array]:
    return {
        prefix + parameter.name: array
        for prefix, layer in weighted_layers(module)
        for parameter, array in zip(layer.parameters, layer.arrays(), strict=True)
    }
