"""Which of Hugging Face's tensors hold each canonical parameter."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.layers.parameter import Stack
from jaxserve.models.spec import ModelSpec, Shapes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _InStack:
    """A parameter that is left in its `Stack`'s tensor, so that it is copied only once."""

    tensor: Any
    stack: Stack = field(metadata={"static": True})


class Layout:
    """The Hub's names, or those of transformers 5's modules where they are `present`."""

    def __init__(self, spec: ModelSpec, present: Container[str] = ()) -> None:
        self.names: dict[str, str | list[str] | Stack] = {}
        """Each parameter's tensor, or each of its experts'."""
        self.shapes: Shapes = {}
        """By tensor."""
        for name, parameter in spec.parameters.items():
            tensor, shape = spec.tensor_name(parameter.tensor, present), parameter.shape
            stack = parameter.stack
            if stack and (stacked := spec.tensor_name(stack.tensor, present)) in present:
                self.names[name] = stack._replace(tensor=stacked)
                self.shapes[stacked] = shape[0], stack.parts * shape[1], shape[2]
            elif "{expert}" in tensor:
                self.names[name] = each = [tensor.format(expert=n) for n in range(shape[0])]
                self.shapes |= dict.fromkeys(each, shape[1:])
            else:
                self.names[name], self.shapes[tensor] = tensor, shape

    def take(self, parameter: str, tensor: Callable[[str], Any]) -> Any:
        """A pytree of the tensors as they are, for `whole`."""
        name = self.names[parameter]
        if isinstance(name, Stack):
            return _InStack(tensor(name.tensor), name._replace(tensor=""))  # Layers share programs.
        return list(map(tensor, name)) if isinstance(name, list) else tensor(name)


def whole(taken: Any, numpy: ModuleType = jnp) -> Any:
    """A parameter as one array."""
    if isinstance(taken, _InStack):
        return numpy.split(taken.tensor, taken.stack.parts, axis=1)[taken.stack.place]
    return numpy.stack(taken) if isinstance(taken, list) else taken
