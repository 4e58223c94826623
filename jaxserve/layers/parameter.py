"""A parameter is declared once, by the layer that uses it.

A layer is made with no arrays. Loading, sharding, LoRA, `llm.params`, saving and `plan` all read
its declarations, and `load` gives it its arrays.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flax import nnx
from jax import Array

from jaxserve.ops.formats import FLOATS, WeightFormat
from jaxserve.ops.interface import DenseOps

M = TypeVar("M", bound=nnx.Module)

OUTPUTS, INPUTS = -2, -1
"""The axes of a matrix."""


class Stored(NamedTuple):
    """Where a checkpoint keeps a parameter: in a tensor of its own, or in one that it shares."""

    tensor: str
    length: int | None = None
    """Of a shared tensor along `axis`. From `start` on, the parameter has `run` of each `step`."""
    start: int = 0
    step: int = 1
    run: int = 1
    axis: int = OUTPUTS
    is_transposed: bool = False
    """Whether the tensor's last two axes must be swapped before all that."""

    def within(self, prefix: str) -> "Stored":
        return self._replace(tensor=prefix + self.tensor)

    def tensor_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a parameter of that shape."""
        sizes = list(shape)
        if self.length:
            sizes[self.axis] = self.length
        return (*sizes[:-2], sizes[-1], sizes[-2]) if self.is_transposed else tuple(sizes)

    def view(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        """The parameter's part of a NumPy or JAX array."""
        tensor = tensor.swapaxes(-1, -2) if self.is_transposed else tensor
        return tensor[self._index(shape)] if self.length else tensor

    def put(self, array: np.ndarray, tensor: np.ndarray) -> None:
        """Writes the parameter into its part."""
        tensor = tensor.swapaxes(-1, -2) if self.is_transposed else tensor
        tensor[self._index(array.shape)] = array

    def _index(self, shape: tuple[int, ...]) -> tuple[Any, ...]:
        end = self.start + self.step * (shape[self.axis] // self.run)
        own: Any = slice(self.start, end, self.step)
        if self.run > 1:
            own = np.add.outer(np.arange(self.start, end, self.step), np.arange(self.run)).ravel()
        return ..., own, *[slice(None)] * (-1 - self.axis)


def side_by_side(
    tensor: str, *, axis: int = OUTPUTS, turns: int = 1, **lengths: int
) -> dict[str, Stored]:
    """For parameters that lie one after another in a tensor, perhaps a share at a time, by name."""
    total, starts = sum(lengths.values()), accumulate(lengths.values(), initial=0)
    if turns == 1:
        return {name: Stored(tensor, total, next(starts), axis=axis) for name in lengths}
    return {
        name: Stored(tensor, total, next(starts) // turns, total // turns, length // turns, axis)
        for name, length in lengths.items()
    }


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
    is_table: bool = False
    stack: Stored | None = None
    """Where a `state_dict` of transformers 5 keeps it, with all the layer's other experts."""
    is_float32: bool = False
    """Whether it stays so, whatever the engine's type."""
    is_buffer: bool = False
    """Training leaves it alone, and a model's size doesn't count it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_experts(self) -> bool:
        """Whether it is a matrix for each index of its first axis."""
        return len(self.shape) == 3 and "{expert}" in self.tensor

    def format(self, chosen: WeightFormat) -> WeightFormat:
        """Its own, where floats are rounded to `chosen` as they load."""
        if not self.may_be_quantised:
            return FLOATS
        return chosen.for_tables if self.is_table else chosen

    def dtype(self, usual: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if self.is_float32 else usual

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
        stack = self.stack and self.stack.within(prefix)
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


def with_layers(module: Any, layers: Iterator[Weighted]) -> Any:
    """Puts others in the places of its `weighted_layers`, in their order."""
    if isinstance(module, Weighted):
        return next(layers)
    for attribute, child in list(vars(module).items()):
        if isinstance(child, nnx.List):
            setattr(module, attribute, nnx.List([with_layers(each, layers) for each in child]))
        elif isinstance(child, nnx.Module):
            setattr(module, attribute, with_layers(child, layers))
    return module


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
