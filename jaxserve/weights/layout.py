"""Which of Hugging Face's tensors hold each canonical parameter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.layers.parameter import Parameter, Stored
from jaxserve.models.spec import ModelSpec, Shapes

ALL = slice(None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _InTensor:
    """A parameter that is left in a tensor that it shares, so that it is copied only once."""

    tensor: Any
    stored: Stored = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})


class Layout:
    """The Hub's tensors, or those of transformers 5's modules where they are `present`."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        locate: Callable[[Parameter], list[Stored]],
        present: Shapes,
    ) -> None:
        """`locate` gives a parameter's possible places under their whole names."""
        self._parameters = parameters
        self.stored: dict[str, Stored] = {}
        """By parameter, with whole names."""
        self.shapes: Shapes = {}
        """By tensor."""
        for name, parameter in parameters.items():
            self.stored[name] = stored = _find(locate(parameter), parameter.shape, present)
            self.shapes |= _tensors(stored, parameter.shape)

    @staticmethod
    def of(spec: ModelSpec, present: Shapes) -> "Layout":
        def locate(parameter: Parameter) -> list[Stored]:
            places = spec.locations(parameter)
            return [own._replace(tensor=spec.tensor_name(own.tensor, present)) for own in places]

        return Layout(spec.parameters, locate, present)

    def take(self, parameter: str, read: Callable[[str, slice], Any], experts: slice = ALL) -> Any:
        """A pytree of the tensors as they are, for `whole`. `read` slices a tensor's first axis."""
        stored, shape = self.stored[parameter], self._parameters[parameter].shape
        if "{expert}" in stored.tensor:
            return [read(name, ALL) for name in self.names(parameter)[experts]]
        tensor = read(stored.tensor, experts)
        if stored == Stored(stored.tensor):
            return tensor
        return _InTensor(tensor, stored._replace(tensor=""), shape)  # Layers share programs.

    def names(self, parameter: str) -> list[str]:
        """Of the tensors that hold it."""
        return list(_tensors(self.stored[parameter], self._parameters[parameter].shape))

    def tensors(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Undoes `take`, for every parameter."""
        tensors: dict[str, np.ndarray] = {}
        for parameter, stored in self.stored.items():
            array = arrays[parameter]
            if "{expert}" in stored.tensor:
                tensors.update(zip(_tensors(stored, array.shape), array, strict=True))
            elif stored == Stored(stored.tensor):
                tensors[stored.tensor] = array
            else:
                empty = np.empty(self.shapes[stored.tensor], array.dtype)
                stored.put(array, tensors.setdefault(stored.tensor, empty))
        return tensors


def whole(taken: Any, numpy: ModuleType = jnp) -> Any:
    """A parameter as one array."""
    if isinstance(taken, _InTensor):
        return taken.stored.view(taken.tensor, taken.shape)
    return numpy.stack(taken) if isinstance(taken, list) else taken


def _find(places: list[Stored], shape: tuple[int, ...], present: Shapes) -> Stored:
    """The first of its locations that is there. Two may differ in nothing but their shapes."""

    def likeness(stored: Stored) -> tuple[bool, bool]:
        name = stored.tensor.format(expert=0)
        return name in present, present.get(name) == stored.tensor_shape(shape)

    return max(places, key=likeness)


def _tensors(stored: Stored, shape: tuple[int, ...]) -> Shapes:
    if "{expert}" in stored.tensor:
        return {stored.tensor.format(expert=n): shape[1:] for n in range(shape[0])}
    return {stored.tensor: stored.tensor_shape(shape)}
